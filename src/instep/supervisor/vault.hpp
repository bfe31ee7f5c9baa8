// What the supervisor keeps of a run's Jobs from one attempt to the next: their copies, and how far they
// came.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "instep/journal/protocol.hpp"
#include "instep/os/descriptor.hpp"

namespace instep::supervisor {

// The ranks whose Jobs belong together. Worlds count from 1 in the order of their first Jobs, and a launched
// rank with no group has -1 - its rank.
using Circle = std::int32_t;

class Vault {
 public:
  struct Copy {
    os::Descriptor memory;
    std::string path;  // where it goes if the run ends in failure
    int attempt = 0;
  };
  struct Course {
    journal::Reach sealed = journal::kFirstReach;
    journal::Reach reached = 0;  // in this attempt
    journal::Reach reached_last = 0;
    journal::Reach reached_ever = journal::kFirstReach;
    journal::Reach stalled_at = 0;
  };

  Course& course_of(Circle circle) { return courses_[circle]; }
  [[nodiscard]] bool has_job() const { return !courses_.empty(); }
  // Counts this attempt as a failure.
  [[nodiscard]] int failures_without_progress() const;
  // Whether this attempt has committed steps that no copy has.
  [[nodiscard]] bool lacks_steps() const;
  void next_attempt(bool after_failure = true);

  // With no memory, it drops the copy.
  void deposit(Circle circle, const std::string& name, std::string path, os::Descriptor memory);
  // Only one from an earlier attempt, since a later Job of the same name in this one is another Job.
  [[nodiscard]] const Copy* find(Circle circle, const std::string& name) const;
  [[nodiscard]] bool has_copy() const { return !copies_.empty(); }
  // For another thread, once the run has ended.
  std::vector<Copy> take_copies();

  std::string advice;    // the latest Job's, on where its state is saved and how to resume
  bool advised = false;  // a verdict has given it

 private:
  std::map<Circle, Course> courses_;
  std::mutex copies_mutex_;
  std::map<std::pair<Circle, std::string>, Copy> copies_;
  int attempt_ = 0;
  int earlier_failures_ = 0;
};

}  // namespace instep::supervisor
