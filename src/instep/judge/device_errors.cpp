// Asynchronous errors and timeouts of a device's backend, for which its own watchdog would end the process.

#include "instep/judge/scene.hpp"

namespace instep::judge {
namespace {

std::vector<Rank> missing_in(const Scene& scene, const Group& group, Rank rank) {
  std::set<Rank> missing;
  for (const Need* need : scene.needs_of(rank)) {
    if (need->group == &group) {
      std::ranges::copy_if(need->missing, std::inserter(missing, missing.end()),
                           [&](Rank other) { return scene.facts(other) != nullptr; });
    }
  }
  return {missing.begin(), missing.end()};
}

Verdict verdict_for(const Scene& scene, const Group& group, const Entry& call) {
  const std::string where = " (" + scene.name(group) + ")";
  Verdict verdict{.kind = Kind::stalled, .ranks = scene.lines({scene.line_of(call, group.members)})};
  if (call.record.kind == journal::Record::Kind::device_error) {
    verdict.kind = Kind::exception;
    verdict.culprits = {call.rank};
    verdict.summary = "NCCL reported an asynchronous error on " + name_ranks({call.rank}) + where;
    verdict.hint = "With NCCL_DEBUG=WARN, NCCL prints the cause.";
  } else if (verdict.culprits = missing_in(scene, group, call.rank); verdict.culprits.empty()) {
    verdict.summary =
        "a call of " + name_ranks({call.rank}) + " did not finish before its timeout passed" + where;
  } else {
    verdict.summary = name_ranks(verdict.culprits) + " did not come before the timeout of " +
                      name_ranks({call.rank}) + " passed" + where;
  }
  return verdict;
}

}  // namespace

std::optional<Finding> find_device_error(const Scene& scene) {
  const Group* group = nullptr;
  const Entry* first = nullptr;
  for (const auto& [id, candidate] : scene.ledger.groups()) {
    for (const auto& [rank, call] : candidate.broken) {
      if (!scene.departure(candidate, rank) && (first == nullptr || call.seen < first->seen)) {
        group = &candidate;
        first = &call;
      }
    }
  }
  if (first == nullptr) {
    return std::nullopt;
  }
  // The program may catch the error and destroy the group, and a rank that caused it may be slow to die.
  return Finding{verdict_for(scene, *group, *first), first->seen + kUnwindingGrace};
}

}  // namespace instep::judge
