#include "instep/supervisor/court.hpp"

namespace instep::supervisor {
namespace {

// After a verdict, for `finally` blocks and for making a new group.
constexpr std::chrono::seconds kTimeToRecover{2};
constexpr std::chrono::seconds kTimeToPassOn{10};

// Samples are frequent while a wait is young, since a cycle is proved with them.
bool sample_is_due(const World& world, const judge::Opinion& opinion, os::Time now) {
  if (!opinion.waiting_since) {
    return false;
  }
  const os::Duration age_at_last = world.sampled_at - *opinion.waiting_since;
  return now - world.sampled_at >=
         std::clamp<os::Duration>(age_at_last, std::chrono::milliseconds(100), std::chrono::seconds(1));
}

}  // namespace

Court::Outcome Court::sit(os::Time now) {
  Outcome outcome;
  std::erase_if(registry_.worlds, [&](const std::shared_ptr<World>& world) {
    newest_world_ = std::max(newest_world_, world->id);
    ranks_have_world_ |= world->of_launched_ranks;
    const bool pending_before = std::exchange(outcome.pending, false);
    hear(*world, now, outcome);
    enforce(*world, now, outcome);
    const bool finished =
        !outcome.pending && world->deserted() && (!world->of_launched_ranks || world->stop_at == os::kNever);
    outcome.pending |= pending_before;
    return finished;
  });
  if (!settings_.watch && !dismissed_ && !outcome.pending && !ranks_convicted()) {
    hear_launch(now, outcome);
  }
  outcome.stop_job |= now >= stop_launch_at_;
  return outcome;
}

void Court::hear(World& world, os::Time now, Outcome& outcome) {
  for (judge::Verdict& warning : world.take_warnings()) {
    events_.push({.kind = Event::Kind::warning, .about = std::move(warning)});
  }
  const auto notice_is_due = [&](const judge::Opinion& opinion) {
    return opinion.notice && (opinion.notice->since != world.noticed_wait || now >= world.next_notice);
  };
  judge::Opinion opinion = world.examine(settings_.policy, now);
  if (opinion.verdict || notice_is_due(opinion) || sample_is_due(world, opinion, now)) {
    sample(world.processes(), now);
    world.sampled_at = now;
    // A rank may have moved while it was sampled, and then its stack belongs with its newer records.
    for (const auto& process : world.processes()) {
      if (process) {
        process->drain(now);
      }
    }
    opinion = world.examine(settings_.policy, now);
  }
  outcome.pending = opinion.pending;
  if (opinion.verdict) {
    convict(world, std::move(*opinion.verdict), now, outcome);
  } else if (opinion.notice && notice_is_due(opinion)) {
    // Each repeat comes when the wait has grown threefold.
    world.noticed_wait = opinion.notice->since;
    world.next_notice =
        now + std::max<os::Duration>(2 * (now - world.noticed_wait), settings_.policy.stall_notice);
    events_.push({.kind = Event::Kind::notice, .about = std::move(opinion.notice->about)});
  }
}

void Court::convict(World& world, judge::Verdict verdict, os::Time now, Outcome& outcome) {
  using judge::Kind;
  world.settled = true;
  const bool ending =
      verdict.kind == Kind::left || verdict.kind == Kind::killed || verdict.kind == Kind::exception;
  if (!ending || now >= excused_until_) {
    publish(std::move(verdict), world.processes());
    standing_.emplace(world.id, world.of_launched_ranks);
    outcome.verdict |= world.of_launched_ranks;
    side_verdict_at_ = world.of_launched_ranks ? side_verdict_at_ : now;
    world.stop_at = settings_.observe ? os::kNever : now + kTimeToRecover;
  }
  if (!settings_.observe) {
    world.break_groups();
  }
}

void Court::enforce(World& world, os::Time now, Outcome& outcome) {
  if (standing_.contains(world.id) && world.regrouped()) {
    standing_.erase(world.id);
    world.stop_at = os::kNever;
    outcome.regrouped |= world.of_launched_ranks;
    events_.push({.kind = Event::Kind::regrouped});
  } else if (now >= world.stop_at) {
    world.stop_at = os::kNever;
    outcome.stop_job |= world.of_launched_ranks;
    for (const auto& process : world.processes()) {
      if (process && !process->facts.ending) {
        outcome.stop.push_back(process->facts.pid);
      }
    }
  }
}

// A rank may fail before it has made a group, or after it has left it.
void Court::hear_launch(os::Time now, Outcome& outcome) {
  std::vector<const judge::RankFacts*> facts;
  std::ranges::transform(registry_.launched, std::back_inserter(facts),
                         [](const auto& process) { return &process->facts; });
  if (std::ranges::none_of(facts,
                           [](const judge::RankFacts* rank) { return rank->raised || rank->ending; })) {
    return;
  }
  const judge::Ledger no_calls(static_cast<int>(facts.size()), GroupId::none, std::nullopt);
  judge::Opinion opinion = judge::examine(no_calls, facts, settings_.policy, now);
  if (opinion.verdict) {
    sample(registry_.launched, now);
    opinion = judge::examine(no_calls, facts, settings_.policy, now);
  }
  outcome.pending = opinion.pending;
  if (opinion.verdict) {
    // A wrapper, such as a shell script, fails because the group that it started has just had its verdict.
    if (ranks_have_world_ || standing_.empty() || now - side_verdict_at_ > kTimeToPassOn) {
      publish(std::move(*opinion.verdict), registry_.launched);
    }
    outcome.verdict = true;
    standing_.emplace(GroupId::none, true);
    // A rank that has raised gets the time to finish its `finally` blocks and exit handlers.
    const bool unwinding = std::ranges::any_of(
        facts, [](const judge::RankFacts* rank) { return rank->raised && !rank->ending; });
    stop_launch_at_ = settings_.observe ? os::kNever : now + (unwinding ? kTimeToRecover : os::Duration{});
  }
}

void Court::sample(std::span<const std::shared_ptr<Process>> processes, os::Time now) {
  for (const auto& process : processes) {
    if (process) {
      process->sample(now, registry_.alive);
    }
  }
}

void Court::publish(judge::Verdict verdict, std::span<const std::shared_ptr<Process>> processes) {
  Event event{.kind = Event::Kind::verdict, .about = std::move(verdict)};
  for (Rank rank = 0; rank < std::ssize(processes); ++rank) {
    if (processes[rank]) {
      const judge::RankFacts& facts = processes[rank]->facts;
      event.details.push_back(
          {rank, facts.pid, facts.raised ? facts.raised->traceback : "", facts.threads, facts.children});
    }
  }
  events_.push(std::move(event));
}

void Court::dismiss() {
  dismissed_ = true;
  for (const auto& world : registry_.worlds) {
    world->settled = true;
  }
}

bool Court::ranks_convicted() const {
  return std::ranges::any_of(standing_, [](const auto& verdict) { return verdict.second; });
}

// A helper's world, such as an evaluation's, is the affair of the rank that started it.
bool Court::convicted() const {
  return ranks_convicted() || (!ranks_have_world_ && standing_.contains(newest_world_));
}

}  // namespace instep::supervisor
