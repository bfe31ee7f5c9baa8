#include "instep/supervisor/court.hpp"

#include "instep/supervisor/absence.hpp"

namespace instep::supervisor {
namespace {

// After a verdict, for `finally` blocks and for making a new group.
constexpr std::chrono::seconds kTimeToRecover{2};
constexpr std::chrono::seconds kTimeToPassOn{10};
// As for a Gloo group.
constexpr std::chrono::minutes kUsualTimeout{30};

// Samples are frequent while a wait is young, since a cycle is proved with them.
bool sample_is_due(const World& world, const judge::Opinion& opinion, os::Time now) {
  if (!opinion.waiting_since) {
    return false;
  }
  const os::Duration age_at_last = world.sampled_at - *opinion.waiting_since;
  return now - world.sampled_at >=
         std::clamp<os::Duration>(age_at_last, std::chrono::milliseconds(100), std::chrono::seconds(1));
}

// Ranks that make calls are never sampled for this. One that lingers gets notices of its own.
bool idleness_is_worth_a_look(const World& world, const judge::Policy& policy, os::Time now) {
  const os::Duration interval = judge::idleness_interval(policy);
  return !world.settled && now - world.sampled_at >= interval &&
         std::ranges::all_of(world.processes(), [&](const auto& process) {
           return process && (process->facts.ending ||
                              (!process->lingering && process->facts.last_progress <= now - interval));
         });
}

}  // namespace

Court::Outcome Court::sit(os::Time now, bool hurry) {
  Outcome outcome;
  head_start_ = hurry ? judge::kGrace : os::Duration{};
  // A copy, since one world's hearing looks at the others.
  for (const std::shared_ptr<World>& world : std::vector(registry_.worlds)) {
    newest_world_ = std::max(newest_world_, world->id);
    ranks_have_world_ |= world->of_launched_ranks;
    const bool pending_before = std::exchange(outcome.pending, false);
    hear(*world, now, outcome);
    enforce(*world, now, outcome);
    const bool finished = !outcome.pending && world->retired == world->is_shared() && world->deserted() &&
                          (!world->of_launched_ranks || world->stop_at == os::kNever);
    outcome.pending |= pending_before;
    if (finished) {
      std::erase(registry_.worlds, world);
    }
  }
  if (!settings_.watch && registry_.placement == nullptr && !dismissed_ && !outcome.pending &&
      !ranks_convicted()) {
    hear_launch(now, outcome);
  }
  for (const auto& [pid, process] : registry_.alive) {
    if (process->lingering && !dismissed_ && !ranks_convicted()) {
      hear_lingering(process, now, outcome);
    }
  }
  // A sweep may lose any number of worlds, and only the last one decides its status.
  std::erase_if(standing_, [&](const auto& verdict) {
    return !verdict.second.on_launched_ranks && verdict.first != newest_world_ &&
           std::ranges::none_of(registry_.worlds,
                                [&](const auto& world) { return world->id == verdict.first; });
  });
  outcome.stop_job |= now >= stop_launch_at_ && !registry_.jobs.hand_over_is_busy(now);
  return outcome;
}

void Court::hear(World& world, os::Time now, Outcome& outcome) {
  for (judge::Verdict& warning : world.take_warnings()) {
    events_.push({.kind = Event::Kind::warning, .about = std::move(warning)});
  }
  if (world.is_shared()) {
    world.settled |= dismissed_;  // nobody will settle its calls, which must not pile up
    return;
  }
  const auto notice_is_due = [&](const judge::Opinion& opinion) {
    return opinion.notice && (opinion.notice->since != world.noticed_wait || now >= world.next_notice);
  };
  judge::Policy policy = settings_.policy;
  if (settings_.may_restart_steps()) {
    policy.step_timeout = registry_.jobs.step_timeout(world.processes());
  }
  judge::Opinion opinion = world.examine(policy, now + head_start_);
  if (opinion.verdict || notice_is_due(opinion) || sample_is_due(world, opinion, now)) {
    sample(world.processes(), now);
    world.sampled_at = now;
    // A rank may have moved while it was sampled, and then its stack belongs with its newer records.
    for (const auto& process : world.processes()) {
      if (process) {
        process->drain(now);
      }
    }
    opinion = world.examine(policy, now + head_start_);
  } else if (!opinion.waiting_since && !opinion.pending &&
             idleness_is_worth_a_look(world, settings_.policy, now)) {
    sample(world.processes(), now);
    world.sampled_at = now;
    opinion.notice = world.notice_idleness(settings_.policy, now);
  }
  outcome.pending = opinion.pending;
  if (opinion.verdict) {
    const Absence absence = explain_absence(world, registry_.worlds, *opinion.verdict, now);
    convict(world, std::move(*opinion.verdict), now, outcome);
    for (World* splinter : absence.splinters) {
      splinter->settled = true;
      splinter->stop_at = world.stop_at;
    }
  } else if (opinion.notice && notice_is_due(opinion)) {
    const Absence absence = explain_absence(world, registry_.worlds, opinion.notice->about, now);
    world.noticed_wait = opinion.notice->since;
    world.next_notice = judge::next_notice(*opinion.notice, settings_.policy, now);
    if (!absence.told_by_another) {
      events_.push({.kind = Event::Kind::notice, .about = std::move(opinion.notice->about)});
    }
  }
}

void Court::convict(World& world, judge::Verdict verdict, os::Time now, Outcome& outcome) {
  using judge::Kind;
  world.settled = true;
  const bool stalled = verdict.kind == Kind::stalled;
  const bool ending =
      verdict.kind == Kind::left || verdict.kind == Kind::killed || verdict.kind == Kind::exception;
  if (!ending || now >= excused_until_) {
    standing_.emplace(world.id, Standing{verdict.kind, world.of_launched_ranks});
    publish(std::move(verdict), world.of_launched_ranks, world.processes());
    outcome.verdict |= world.of_launched_ranks;
    side_verdict_at_ = world.of_launched_ranks ? side_verdict_at_ : now;
    world.stop_at = settings_.observe ? os::kNever : now + kTimeToRecover;
  }
  if (!settings_.observe) {
    registry_.jobs.begin_hand_over(world.processes(), stalled, now);
    world.break_groups();
  }
}

Court::Outcome Court::enter(cluster::Ruling ruling, os::Time now) {
  Outcome outcome;
  details_from_afar_ = std::move(ruling.details);
  if (ruling.world != cluster::kLaunch) {
    convict(*registry_.shared_world(ruling.world), std::move(ruling.verdict), now, outcome);
  } else if (!ranks_convicted() || settings_.observe) {
    standing_.emplace(GroupId::none, Standing{ruling.verdict.kind, true});
    std::vector<std::shared_ptr<Process>> by_rank(registry_.placement->here().first);
    by_rank.insert(by_rank.end(), registry_.launched.begin(), registry_.launched.end());
    sample(by_rank, now);
    publish(std::move(ruling.verdict), true, by_rank);
    outcome.verdict = true;
  }
  if (ruling.world == cluster::kLaunch) {
    wind_up(now);
  }
  details_from_afar_.clear();
  charge_.reset();
  return outcome;
}

void Court::wind_up(os::Time now) {
  dismiss();
  if (settings_.observe) {
    return;
  }
  for (const auto& world : registry_.worlds) {
    if (world->is_shared()) {
      registry_.jobs.begin_hand_over(world->processes(), false, now);
      world->break_groups();
    }
  }
  stop_launch_at_ = std::min(stop_launch_at_, now + kTimeToRecover);
}

void Court::enforce(World& world, os::Time now, Outcome& outcome) {
  if (standing_.contains(world.id) && world.regrouped() && !(world.is_shared() && dismissed_)) {
    standing_.erase(world.id);
    world.stop_at = os::kNever;
    outcome.regrouped |= world.of_launched_ranks;
    if (!world.is_shared()) {  // of those, only the coordinator knows
      events_.push({.kind = Event::Kind::regrouped});
    }
  } else if (now >= world.stop_at && !registry_.jobs.hand_over_is_busy(now)) {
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
  judge::Opinion opinion = judge::examine(no_calls, facts, settings_.policy, now + head_start_);
  if (opinion.verdict) {
    sample(registry_.launched, now);
    opinion = judge::examine(no_calls, facts, settings_.policy, now + head_start_);
  }
  outcome.pending = opinion.pending;
  if (opinion.verdict) {
    standing_.emplace(GroupId::none, Standing{opinion.verdict->kind, true});
    // A wrapper, such as a shell script, fails because the group that it started has just had its verdict.
    if (ranks_have_world_ || !side_verdict_at_ || now - *side_verdict_at_ > kTimeToPassOn) {
      publish(std::move(*opinion.verdict), true, registry_.launched);
    }
    outcome.verdict = true;
    // A rank that has raised gets the time to finish its `finally` blocks and exit handlers.
    const bool unwinding = std::ranges::any_of(
        facts, [](const judge::RankFacts* rank) { return rank->raised && !rank->ending; });
    stop_launch_at_ = settings_.observe ? os::kNever : now + (unwinding ? kTimeToRecover : os::Duration{});
  }
}

void Court::hear_lingering(const std::shared_ptr<Process>& process, os::Time now, Outcome& outcome) {
  if (!process->lingering || !process->lingering->look_is_due(now)) {
    return;
  }
  Lingering& lingering = *process->lingering;
  const judge::RankFacts& facts = process->facts;
  process->sample(now, registry_.alive);
  // A thread that is in a collective is the judge's affair.
  const auto world = process->world.lock();
  if (!settings_.observe && !(world && !world->settled && world->awaits_peers(process->rank))) {
    Lingering::ask_for_holders(facts);
  }
  const os::Duration own = process->timeout.value_or(os::Duration{});
  const os::Duration timeout =
      settings_.policy.stall_timeout.value_or(own > os::Duration{} ? own : kUsualTimeout);
  const Lingering::Advice advice = lingering.advise(facts, settings_.policy.stall_notice, timeout, now);
  if (advice == Lingering::Advice::notice) {
    events_.push({.kind = Event::Kind::notice, .about = lingering.describe_stall(process->rank, facts, now)});
  } else if (advice == Lingering::Advice::stop) {
    std::vector<std::shared_ptr<Process>> by_rank(process->rank + 1);
    by_rank.back() = process;
    publish(lingering.describe_stall(process->rank, facts, now), facts.launched, by_rank);
    standing_.emplace(facts.launched ? GroupId::none : newest_world_,
                      Standing{judge::Kind::stalled, facts.launched});
    process->lingering.reset();
    outcome.verdict |= facts.launched;
    if (!settings_.observe) {
      outcome.stop_job |= facts.launched;
      outcome.stop.push_back(facts.pid);
    }
  }
}

void Court::sample(std::span<const std::shared_ptr<Process>> processes, os::Time now) {
  for (const auto& process : processes) {
    if (process) {
      process->sample(now, registry_.alive);
    }
  }
}

void Court::publish(judge::Verdict verdict, bool on_launched_ranks,
                    std::span<const std::shared_ptr<Process>> processes) {
  if (const Placement* placement = registry_.placement) {
    for (judge::RankLine& line : verdict.ranks) {
      line.host = line.host.empty() ? placement->own_name() : line.host;
    }
    charge_ = on_launched_ranks ? std::optional(cluster::Ruling{.verdict = verdict}) : charge_;
  }
  const bool restarts = on_launched_ranks ? foreword_(verdict.kind) : settings_.max_restarts > 0;
  if (const std::string advice = restarts ? "" : registry_.jobs.advice(processes); !advice.empty()) {
    verdict.hint += (verdict.hint.empty() ? "" : "\n") + advice;
  }
  Event event{.kind = Event::Kind::verdict, .about = std::move(verdict)};
  for (Rank rank = 0; rank < std::ssize(processes); ++rank) {
    if (processes[rank]) {
      event.details.push_back(judge::detail_of(rank, processes[rank]->facts));
    }
  }
  std::ranges::copy_if(details_from_afar_, std::back_inserter(event.details),
                       [&](const RankDetail& it) { return !registry_.placement->here().contains(it.rank); });
  std::ranges::sort(event.details, {}, &RankDetail::rank);
  events_.push(std::move(event));
}

void Court::dismiss() {
  dismissed_ = true;
  for (const auto& world : registry_.worlds) {
    world->settled = true;
  }
}

bool Court::ranks_convicted() const {
  return std::ranges::any_of(standing_, [](const auto& verdict) { return verdict.second.on_launched_ranks; });
}

// A helper's world, such as an evaluation's, is the affair of the rank that started it.
std::optional<judge::Kind> Court::standing_verdict() const {
  const auto found = std::ranges::find_if(standing_, [&](const auto& verdict) {
    return verdict.second.on_launched_ranks || (!ranks_have_world_ && verdict.first == newest_world_);
  });
  return found == standing_.end() ? std::nullopt : std::optional(found->second.kind);
}

}  // namespace instep::supervisor
