#include "instep/judge/judge.hpp"

#include "instep/judge/job.hpp"

namespace instep::judge {
namespace {

// An exception that came before the rank's collective failed caused the mismatch, as in a `finally` block.
bool raised_first(const Scene& scene) {
  return std::ranges::any_of(scene.ranks, [](const RankFacts* facts) {
    return facts != nullptr && facts->raised &&
           facts->raised->cause == journal::Raised::Cause::own_before_echo;
  });
}

// The rules that need no timeout. An earlier one's evidence is the cause of a later one's.
std::optional<Finding> find_proof(const Scene& scene) {
  if (auto finding = raised_first(scene) ? find_failure(scene, Among::causes) : std::nullopt) {
    return finding;
  }
  for (const Among among : {Among::causes, Among::all}) {
    for (const auto rule : {find_mismatch, find_failure, find_departure}) {
      if (auto finding = rule(scene, among)) {
        return finding;
      }
    }
  }
  if (auto finding = find_device_error(scene)) {
    return finding;
  }
  return find_cause_of_echo(scene);
}

}  // namespace

Opinion examine(const Ledger& ledger, std::span<const RankFacts* const> ranks, const Policy& policy,
                Time now) {
  const Scene scene(ledger, ranks, now);
  Opinion opinion;
  for (const Need& need : scene.needs) {
    if (now - need.since >= kGrace / 2 && scene.stands(need)) {
      opinion.waiting_since = std::max(opinion.waiting_since.value_or(need.since), need.since);
    }
  }
  std::optional<Finding> finding = find_proof(scene);
  const std::optional<Cycle> cycle = finding || !opinion.waiting_since ? std::nullopt : find_cycle(scene);
  if (cycle && cycle->proof) {
    finding = cycle->finding;
  }
  if (!finding) {
    find_stall(scene, policy, cycle, opinion);
  } else if (now >= finding->ripe_at || std::ranges::all_of(ranks, [](const RankFacts* facts) {
               return facts == nullptr || facts->ending;
             })) {
    if (std::string hint = hint_for_job(scene, finding->verdict); !hint.empty()) {
      finding->verdict.hint = std::move(hint);
    }
    opinion.verdict = std::move(finding->verdict);
  } else {
    opinion.pending = true;
  }
  return opinion;
}

Verdict describe_warning(const Ledger& ledger, std::span<const RankFacts* const> ranks,
                         const Ledger::Warning& warning) {
  const Scene scene(ledger, ranks, warning.second.seen);
  const auto group = ledger.groups().find(warning.first.record.group);
  const std::vector<Rank> members =
      group == ledger.groups().end() ? std::vector<Rank>{} : group->second.members;
  return {.summary = "warning: " +
                     name_ranks({std::min(warning.first.rank, warning.second.rank),
                                 std::max(warning.first.rank, warning.second.rank)}) +
                     " exchange bytes under different dtypes",
          .hint = "The bytes are copied as they are, and not converted.",
          .ranks = {scene.line_of(warning.first, members), scene.line_of(warning.second, members)}};
}

}  // namespace instep::judge
