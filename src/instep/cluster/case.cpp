#include "instep/cluster/case.hpp"

#include "instep/cluster/hearing.hpp"

namespace instep::cluster {
namespace {

using std::chrono::seconds;

// Enough rounds to search the longest stream.
constexpr int kMaxWithheld = 16;
constexpr std::size_t kMaxDetails = 4;
// Each host gets every verdict, so its size must not grow with the job's.
constexpr std::size_t kMaxDistinctLines = 128;

judge::Verdict abridged(judge::Verdict verdict) {
  std::set<std::tuple<std::string, std::string, int>> distinct;
  for (const bool culprits : {true, false}) {
    for (judge::RankLine& line : verdict.ranks) {
      if (std::ranges::binary_search(verdict.culprits, line.rank) != culprits ||
          distinct.contains(std::tie(line.doing, line.file, line.line))) {
        continue;
      }
      if (distinct.size() < kMaxDistinctLines) {
        distinct.emplace(line.doing, line.file, line.line);
      } else {
        line = {line.rank, "not listed"};
      }
    }
  }
  return verdict;
}

std::vector<judge::RankDetail> details_of(const judge::Verdict& verdict, const Hearing& hearing) {
  std::vector<Rank> ranks = verdict.culprits;
  std::ranges::transform(verdict.ranks, std::back_inserter(ranks), &judge::RankLine::rank);
  std::vector<judge::RankDetail> details;
  for (auto rank = ranks.begin(); rank != ranks.end() && details.size() < kMaxDetails; ++rank) {
    if (hearing.facts[*rank] != nullptr &&
        std::ranges::count(details, *rank, &judge::RankDetail::rank) == 0) {
      details.push_back(judge::detail_of(*rank, *hearing.facts[*rank]));
    }
  }
  return details;
}

}  // namespace

// Looks are frequent while a wait is young, since a cycle is proved with them.
bool Case::is_worth_a_look(const judge::Policy& policy, Time now) const {
  if (world_ == kLaunch) {
    return false;
  }
  if (waiting_since_) {
    return now - heard_at_ >= std::clamp<Duration>(heard_at_ - *waiting_since_, kStandstill, seconds(1));
  }
  return now - std::max(heard_at_, active_at_) >= judge::idleness_interval(policy);
}

void Case::begin_round(const judge::Policy& policy, Time now) {
  began_ = now;
  retiring_ = world_ != kLaunch && deserted_ && !is_pending();
  testifying_ = !closed_ && !retiring_ && (hearing_due_ || is_worth_a_look(policy, now));
}

WorldProbe Case::probe_for(int host) const {
  return {world_, closed_ ? std::vector<Advance>{} : comparison_.advances_for(reports_[host].digests),
          to_unfollow_, testifying_, retiring_};
}

void Case::end_round(const judge::Policy& policy, bool may_judge, Findings& findings) {
  to_unfollow_.clear();
  std::uint64_t incidents = 0;
  waiting_since_.reset();
  deserted_ = true;
  for (const WorldReport& report : reports_) {
    comparison_.add(report.digests);
    incidents += report.incidents;
    // No party is missing from such a wait, so only a timeout can come of it.
    if (report.waiting_since && began_ - *report.waiting_since >= judge::idleness_interval(policy)) {
      waiting_since_ = std::max(waiting_since_, report.waiting_since);
    }
    active_at_ = std::max(active_at_, report.active_at);
    deserted_ &= report.deserted;
  }
  comparison_.end_round(began_);
  waiting_since_ = std::max(waiting_since_, comparison_.waiting_since());
  hearing_due_ |= std::exchange(incidents_, incidents) != incidents;
  if (testifying_ && may_judge &&
      std::ranges::all_of(reports_, [](const WorldReport& it) { return it.testimony.has_value(); })) {
    hear(policy, findings);
  }
  hearing_due_ |= comparison_.has_difference();
  for (WorldReport& report : reports_) {
    report.testimony.reset();
  }
}

// It judges as of the round's start. Evidence that was old enough then had its time to show on every host.
void Case::hear(judge::Policy policy, Findings& findings) {
  heard_at_ = began_;
  std::vector<const Testimony*> testimonies;
  bool cut = false;
  for (const WorldReport& report : reports_) {
    testimonies.push_back(&*report.testimony);
    cut |= report.testimony->cut;
    policy.step_timeout = std::max(policy.step_timeout, report.step_timeout);
  }
  Hearing hearing(testimonies, shape_.ranks_per_host);
  to_unfollow_ = hearing.to_unfollow;
  if (expiry_ = expiry_ ? expiry_ : hearing.ledger.expiry(); expiry_) {
    hearing.ledger.restore(*expiry_);
  }
  for (const judge::Ledger::Warning& warning : hearing.ledger.take_warnings()) {
    if (warned_lines_.emplace(warning.first.record.call.op, warning.first.record.site.line).second) {
      findings.words.push_back({true, judge::describe_warning(hearing.ledger, hearing.facts, warning)});
    }
  }
  judge::Opinion opinion = judge::examine(hearing.ledger, hearing.facts, policy, began_);
  // The first cause may lie among the calls that were cut.
  const bool unclear = cut && comparison_.has_backlog() && (opinion.verdict || deserted_);
  withheld_ = unclear && withheld_ < kMaxWithheld ? withheld_ + 1 : 0;
  hearing_due_ = opinion.pending || withheld_ > 0;
  if (hearing_due_) {
    return;
  }
  if (opinion.verdict) {
    closed_ = true;
    std::vector<judge::RankDetail> details = details_of(*opinion.verdict, hearing);
    findings.ruling = {
        .world = world_, .verdict = abridged(std::move(*opinion.verdict)), .details = std::move(details)};
    return;
  }
  comparison_.pardon();
  const bool may_be_idle = world_ != kLaunch && !opinion.notice && !opinion.waiting_since;
  consider(may_be_idle ? judge::notice_idleness(hearing.ledger, hearing.facts, policy, began_)
                       : std::move(opinion.notice),
           policy, findings);
}

void Case::consider(std::optional<judge::Notice> notice, const judge::Policy& policy, Findings& findings) {
  // A wait's start moves a little from one hearing to the next, with the letters' delays.
  const Duration play = std::clamp<Duration>(policy.stall_notice / 2, judge::kGrace, seconds(5));
  if (notice && (std::chrono::abs(notice->since - noticed_wait_) > play || began_ >= next_notice_)) {
    noticed_wait_ = notice->since;
    next_notice_ = judge::next_notice(*notice, policy, began_);
    findings.words.push_back({false, abridged(std::move(notice->about))});
  }
}

}  // namespace instep::cluster
