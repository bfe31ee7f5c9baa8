// Whether a worker's failure was chance, or the fault of a sample or a batch. It does no I/O.
#pragma once

#include <cstdint>
#include <map>

namespace instep::loader {

enum class Failure : std::uint8_t {
  killed,  // by a signal that usually comes from outside
  crashed,
  timed_out,
};

enum class Culprit : std::uint8_t { chance, sample, batch };

// The failures of one worker's successors since its last batch.
class Blame {
 public:
  // `position` is the sample's, or negative if the worker was at none.
  Culprit after(Failure failure, std::int64_t position) {
    const int weight = failure == Failure::killed ? 1 : kOwnFailure;
    if (position >= 0 && (of_sample_[position] += weight) >= kGuiltOfSample) {
      of_sample_.erase(position);
      of_batch_ = 0;
      return Culprit::sample;
    }
    if ((of_batch_ += weight) >= kGuiltOfBatch) {
      *this = {};
      return Culprit::batch;
    }
    return Culprit::chance;
  }

 private:
  // A kill counts for less, since it may hit a slow sample twice by chance.
  static constexpr int kOwnFailure = 3;
  static constexpr int kGuiltOfSample = 2 * kOwnFailure - 1;
  static constexpr int kGuiltOfBatch = 4 * kOwnFailure;

  std::map<std::int64_t, int> of_sample_;
  int of_batch_ = 0;
};

}  // namespace instep::loader
