#include "instep/supervisor/track.hpp"

#include "instep/os/process.hpp"
#include "instep/supervisor/world.hpp"

namespace instep::supervisor {
namespace {

using journal::Milestone;

constexpr std::size_t kMostKnownFrames = 1024;
constexpr std::size_t kMostSightedLines = 256;
constexpr double kFading = 0.8;
// The court samples a rank's state at least this often while somebody waits.
constexpr std::chrono::seconds kFreshFacts{2};

// Across hosts even a matched call stays open for some of the coordinator's rounds.
constexpr std::chrono::seconds kTimeToSettle{1};

// The totals start again if the process calls exec.
judge::Stretch between(const journal::Activity& before, const journal::Activity& now) {
  judge::Stretch stretch{.length = std::max(now.at - before.at, os::Duration{})};
  stretch.peers = std::clamp(now.peers - before.peers, os::Duration{}, stretch.length);
  stretch.data = std::clamp(now.data - before.data, os::Duration{}, stretch.length - stretch.peers);
  if (const std::optional<Milestone> milestone = now.best_milestone()) {
    // The step that brings a better milestone has been counted already, by the last.
    const bool is_recount = before.best_milestone() && before.best_milestone() != milestone;
    const std::uint64_t total = now.count(*milestone).total;
    stretch.steps = total - std::min(before.count(*milestone).total + (is_recount ? 1 : 0), total);
  }
  return stretch;
}

std::string name_of_call(const journal::Record& record) {
  return record.origin == journal::Origin::ddp_gradients ? "DDP gradients"
                                                         : std::string(name_of(record.call.op));
}

// Since when its main thread waits.
std::optional<os::Time> recorded_wait(const World& world, const Process& process) {
  const auto& waits = world.ledger().rank(process.rank).waits;
  const auto found = waits.find(process.facts.pid);
  return found == waits.end() ? std::nullopt : std::optional(found->second.since);
}

}  // namespace

void Track::glance() {
  if (!process_->activity || process_->activity->at == glanced_.at) {
    return;
  }
  journal::Activity now = *process_->activity;
  now.peers += unseen_;
  const os::Duration more = unseen_wait(now);
  unseen_ += more;
  now.peers += more;
  judge::Stretch stretch = between(std::exchange(glanced_, now), now);
  stretch.has_messages = std::exchange(messages_, process_->messages) != process_->messages;
  stopwatch_.add(stretch);
}

// A rank on NCCL waits for its peers if it has made a call that they have not, and no other since the last
// glance. So the first 50 ms of a wait are missed, and a rank that is only a little ahead does not count.
os::Duration Track::unseen_wait(const journal::Activity& now) {
  if (std::exchange(calls_, process_->calls) != process_->calls) {
    called_at_ = now.at;
  }
  const auto world = process_->world.lock();
  const bool unseen = world && world->is_awaited_unseen(process_->last_call);
  on_device_ |= unseen;
  const os::Time since = called_at_ + (unseen && world->is_shared() ? kTimeToSettle : os::Duration{});
  waits_unseen_ = unseen && now.at > since && !process_->facts.ending &&
                  world->is_held_up(process_->rank, process_->last_call);
  if (!waits_unseen_) {
    return {};
  }
  const judge::Stretch seen = between(glanced_, now);
  return std::min(seen.length - seen.peers - seen.data, now.at - since);
}

RankSurvey Track::survey(os::Time now) {
  glance();
  RankSurvey survey{.rank = process_->rank,
                    .pid = process_->facts.pid,
                    .line = read_line(),
                    .memory = process_->facts.resident_bytes,
                    .on_device = on_device_};
  describe(survey, now);
  measure(survey);
  surveyed_ = glanced_;
  Sightings& sightings = survey.state == "data" ? loading_ : computing_;
  if (survey.state != "peers" && !survey.line.file.empty() && sightings.size() < kMostSightedLines) {
    ++sightings[survey.line];
  }
  return survey;
}

void Track::measure(RankSurvey& survey) const {
  const judge::Stretch stretch = between(surveyed_, glanced_);
  survey.steps = stretch.steps;
  survey.length = stretch.length;
  survey.peers = stretch.peers;
  survey.data = stretch.data;
  const std::optional<Milestone> milestone = glanced_.best_milestone();
  if (!milestone) {
    return;
  }
  constexpr std::array kNames{"backward passes", "optimizer steps", "committed steps"};
  const auto [total, last_at] = glanced_.count(*milestone);
  const auto [earlier, earlier_at] = surveyed_.count(*milestone);
  survey.counts = kNames.at(static_cast<std::size_t>(*milestone));
  survey.step = *milestone == Milestone::commit ? glanced_.job_step : total;
  survey.idle = os::Clock::now() - last_at;
  if (earlier > 0 && survey.steps > 0 && last_at > earlier_at) {
    survey.timed_steps = survey.steps;
    survey.stepping = last_at - earlier_at;
  }
}

void Track::describe(RankSurvey& survey, os::Time now) const {
  const judge::RankFacts& facts = process_->facts;
  const journal::Activity& activity = glanced_;
  const auto world = process_->world.lock();
  // The meter does not time the making of a group.
  const std::optional<os::Time> recorded = world ? recorded_wait(*world, *process_) : std::nullopt;
  if (facts.ending) {
    survey.state = "ended";
    survey.what = facts.ending->signal   ? os::signal_name(*facts.ending->signal)
                  : facts.ending->status ? "status " + std::to_string(*facts.ending->status)
                                         : "";
  } else if (facts.stopped && facts.sampled_at > now - kFreshFacts) {
    survey.state = "stopped";
  } else if (facts.raised) {
    survey.state = "raised";
    survey.what = facts.raised->type;
  } else if (activity.awaited == journal::Awaited::data) {
    survey.state = "data";
    survey.waited = activity.at - activity.awaited_since;
  } else if (activity.awaited || recorded) {
    survey.state = "peers";
    survey.what = name_of_call(process_->last_call);
    survey.waited = activity.awaited ? activity.at - activity.awaited_since : now - recorded.value();
  } else if (waits_unseen_) {
    survey.state = "peers";
    survey.what = name_of_call(process_->last_call);
    survey.waited = activity.at - called_at_;
  } else if (facts.exiting || process_->lingering) {
    survey.state = "exiting";
  } else {
    survey.state = process_->has_joined() || activity.best_milestone() ? "computing" : "starting";
  }
}

Track::Line Track::read_line() {
  const judge::RankFacts& facts = process_->facts;
  if (!process_->journal) {
    return {};
  }
  const journal::FrameReader reader(facts.interpreter.layout, facts.pid);
  if (main_thread_ == 0) {
    const auto threads = reader.threads();
    const auto main = std::ranges::find(threads, facts.pid, &journal::FrameReader::Thread::id);
    main_thread_ = main == threads.end() ? 0 : main->state;
  }
  if (frames_.size() > kMostKnownFrames) {
    frames_.clear();
  }
  std::vector<journal::Frame> stack;
  reader.walk(main_thread_, [&](const journal::FrameReader::Position& position) {
    auto& [known, frame] = frames_[position.instruction];
    if (known != position) {
      known = position;
      frame = reader.resolve(position);
    }
    stack.push_back(frame);
    return !facts.interpreter.is_users(frame.file);
  });
  main_thread_ = stack.empty() ? 0 : main_thread_;
  const journal::Frame* frame = facts.interpreter.users_frame(stack);
  return frame == nullptr ? Line{} : Line{frame->file, frame->line};
}

judge::Lap Track::take_lap() {
  judge::Lap lap = stopwatch_.take_lap();
  const os::Duration queued =
      process_->facts.ending ? queued_ : os::queueing_of(std::array{process_->facts.pid}).past;
  lap.rank = process_->rank;
  lap.queued = std::max(queued - std::exchange(queued_, queued), os::Duration{});
  lap.computing = take_favourite(computing_);
  lap.loading = take_favourite(loading_);
  return lap;
}

Track::Line Track::take_favourite(Sightings& sightings) {
  const auto most = std::ranges::max_element(sightings, {}, &Sightings::value_type::second);
  Line favourite = most == sightings.end() ? Line{} : most->first;
  for (auto& [line, count] : sightings) {
    count *= kFading;
  }
  std::erase_if(sightings, [](const auto& sighting) { return sighting.second < 0.1; });
  return favourite;
}

}  // namespace instep::supervisor
