#include "instep/judge/lookout.hpp"

#include <algorithm>
#include <cmath>

namespace instep::judge {
namespace {

constexpr std::size_t kRememberedOccasions = 1024;
// Unlike processors round an update differently, which in float32 stays far below this.
constexpr float kDriftTolerance = 1e-4F;

bool lie_apart(journal::Mark one, journal::Mark other) {
  if (!std::isfinite(one.norm) || !std::isfinite(other.norm)) {
    return std::isfinite(one.norm) != std::isfinite(other.norm);
  }
  const float gap = std::max(std::abs(one.projection - other.projection), std::abs(one.norm - other.norm));
  return gap > kDriftTolerance * std::max(one.norm, other.norm);
}

Verdict describe_drift(const Sighting& low, const Sighting& high, const std::vector<std::string>& names) {
  const std::string doing =
      "after " + std::to_string(low.updates) + (low.updates == 1 ? " update" : " updates");
  return {
      .summary = "warning: the DDP replicas of " + name_ranks({low.rank, high.rank}) + " have drifted apart",
      .hint = "They differ in " + name_some(names, 3) +
              ".\n"
              "Run the forward pass through the DDP wrapper, not through .module, and wrap the model after\n"
              "adding or unfreezing parameters. All ranks must use one learning rate, and edit alike.",
      .ranks = {{low.rank, doing, low.file, low.line}, {high.rank, doing, high.file, high.line}}};
}

Verdict describe_repeated_order(const Sighting& sighting) {
  return {.summary = "warning: a DistributedSampler repeats its order, since set_epoch is never called",
          .hint = "Call sampler.set_epoch(epoch) before each epoch, or every epoch has the same batches.",
          .ranks = {{sighting.rank, "trains on the same order again", sighting.file, sighting.line}}};
}

}  // namespace

Lookout::Outcome Lookout::add(const Sighting& sighting) {
  Outcome outcome = sighting.kind == Sighting::Kind::replica
                        ? compare(sighting)
                        : Outcome{!warned_.contains(sighting.kind), describe_repeated_order(sighting)};
  if (outcome.warning && !warned_.insert(sighting.kind).second) {
    outcome.warning.reset();
  }
  return outcome;
}

Lookout::Outcome Lookout::compare(const Sighting& sighting) {
  if (sighting.names.empty() || sighting.marks.empty() ||
      sighting.marks.size() % sighting.names.size() != 0) {
    return {};
  }
  const auto [known, is_new] = first_.try_emplace(sighting.occasion, sighting);
  if (is_new) {
    occasions_.push_back(sighting.occasion);
    for (; occasions_.size() > kRememberedOccasions; occasions_.pop_front()) {
      first_.erase(occasions_.front());
    }
    return {.is_news = true};
  }
  const Sighting& first = known->second;
  if (first.rank == sighting.rank || first.names != sighting.names ||
      first.marks.size() != sighting.marks.size()) {
    return {};
  }
  std::vector<std::string> names;
  for (std::size_t index = 0; index < first.names.size(); ++index) {
    bool always_apart = true;
    for (std::size_t at = index; at < first.marks.size(); at += first.names.size()) {
      always_apart &= lie_apart(first.marks[at], sighting.marks[at]);
    }
    if (always_apart) {
      names.push_back(first.names[index]);
    }
  }
  if (names.empty()) {
    return {};
  }
  return {true, first.rank < sighting.rank ? describe_drift(first, sighting, names)
                                           : describe_drift(sighting, first, names)};
}

}  // namespace instep::judge
