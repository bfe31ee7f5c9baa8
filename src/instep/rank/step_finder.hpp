// Finds the steps of an unedited script among the updates of its optimizers.
#pragma once

#include <cstddef>
#include <unordered_set>

namespace instep::rank {

class StepFinder {
 public:
  // A step may update several optimizers, so the next begins when one of them comes again.
  bool begins_step(const void* optimizer) {
    if (first_ != nullptr && optimizer != first_ && others_.size() < kMostOptimizers &&
        others_.insert(optimizer).second) {
      return false;
    }
    first_ = optimizer;
    if (!others_.empty()) {
      others_ = {};
    }
    return true;
  }

 private:
  // Some programs have one for each parameter, and others make a new one for each step.
  static constexpr std::size_t kMostOptimizers = 10'000;

  const void* first_ = nullptr;
  std::unordered_set<const void*> others_;
};

}  // namespace instep::rank
