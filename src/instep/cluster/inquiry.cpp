#include "instep/cluster/inquiry.hpp"

namespace instep::cluster {
namespace {

constexpr std::chrono::milliseconds kShortestRound{100};
// So that the store and the coordinator are idle for most of a round, whatever the job's size.
constexpr std::chrono::microseconds kRoundPerHost{250};
// How far a host's newest world may be ahead of the last that was heard of.
constexpr WorldKey kMaxNewWorlds = 256;

}  // namespace

Inquiry::Inquiry(Generation generation, Shape shape, judge::Policy policy)
    : generation_(generation), shape_(shape), policy_(policy), awaited_(shape.hosts) {
  cases_.try_emplace(kLaunch, kLaunch, shape);
}

bool Inquiry::any(bool (Case::*test)() const) const {
  return std::ranges::any_of(cases_, [&](const auto& it) { return (it.second.*test)(); });
}

Time Inquiry::next_round() const {
  if (unanswered_ != 0 || finished_) {
    return os::kNever;
  }
  const Duration usual = std::max<Duration>(kShortestRound, kRoundPerHost * shape_.hosts);
  if (any(&Case::is_in_a_hurry) || (closing_ && !in_last_rounds_)) {
    return began_;
  }
  return began_ + (any(&Case::is_pending) ? usual / 2 : usual);
}

std::vector<Probe> Inquiry::begin_round(Time now) {
  began_ = now;
  unanswered_ = shape_.hosts;
  awaited_.assign(shape_.hosts, true);
  const bool first_of_the_last = std::exchange(in_last_rounds_, closing_) != closing_;
  std::vector<Probe> probes(shape_.hosts, Probe{generation_});
  for (auto& [world, it] : cases_) {
    if (first_of_the_last) {
      it.call_hearing();
    }
    it.begin_round(policy_, now);
    for (int host = 0; host < shape_.hosts; ++host) {
      probes[host].worlds.push_back(it.probe_for(host));
    }
  }
  std::erase_if(cases_, [](const auto& it) { return it.second.is_retired(); });
  return probes;
}

bool Inquiry::add(int host, Report report) {
  if (report.generation != generation_ || !awaited_[host]) {
    return false;
  }
  awaited_[host] = false;
  const WorldKey limit = newest_ + kMaxNewWorlds;
  for (WorldReport& world : report.worlds) {
    for (; newest_ < std::min(world.world, limit); ++newest_) {
      cases_.try_emplace(newest_ + 1, newest_ + 1, shape_);
    }
    if (const auto found = cases_.find(world.world); found != cases_.end()) {
      found->second.add(host, std::move(world));
    }
  }
  return --unanswered_ == 0;
}

Report Inquiry::report_of_finished_host(Time now) const {
  const RankAccount rank{
      judge::RankFacts{.launched = true, .ending = judge::Ending{now - std::chrono::minutes(1), 0}}, true};
  Report report{generation_};
  for (const auto& [world, it] : cases_) {
    report.worlds.push_back(
        {.world = world, .deserted = true, .testimony = Testimony{std::vector(shape_.ranks_per_host, rank)}});
  }
  return report;
}

Findings Inquiry::end_round(bool convicted) {
  Findings findings;
  bool pending = false;
  for (auto it = std::next(cases_.begin()); it != cases_.end(); ++it) {
    it->second.end_round(policy_, !findings.ruling, findings);
    pending |= it->second.is_pending();
  }
  cases_.at(kLaunch).end_round(policy_, !convicted && !pending && !findings.ruling, findings);
  finished_ = in_last_rounds_ && (convicted || !any(&Case::is_pending)) && !findings.ruling;
  if (findings.ruling) {
    findings.ruling->generation = generation_;
  }
  return findings;
}

void Inquiry::close() { closing_ = true; }

}  // namespace instep::cluster
