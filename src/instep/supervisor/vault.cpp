#include "instep/supervisor/vault.hpp"

#include <algorithm>
#include <system_error>

#include "instep/supervisor/output/thread.hpp"

namespace instep::supervisor {
namespace {

// Freeing a GiB takes a fifth of a second, which neither the event loop nor a rank should wait for.
void close_in_background(os::Descriptor memory) {
  try {
    output::start_thread([closed = std::move(memory)] {}).detach();
  } catch (const std::system_error&) {
    // With no thread to be had, it has been closed here.
  }
}

}  // namespace

int Vault::failures_without_progress() const {
  const bool progress = std::ranges::any_of(
      courses_, [](const auto& course) { return course.second.reached > course.second.reached_ever; });
  return progress ? 0 : earlier_failures_ + 1;
}

bool Vault::lacks_steps() const {
  return std::ranges::any_of(courses_, [](const auto& course) {
    return course.second.reached % journal::kFirstReach > course.second.sealed % journal::kFirstReach;
  });
}

void Vault::next_attempt(bool after_failure) {
  earlier_failures_ = std::min(failures_without_progress(), earlier_failures_ + (after_failure ? 1 : 0));
  ++attempt_;
  for (auto& [circle, course] : courses_) {
    course.reached_ever = std::max(course.reached_ever, course.reached);
    course.reached_last = course.reached != 0 ? course.reached : course.reached_last;
    course.reached = 0;
  }
}

void Vault::deposit(Circle circle, const std::string& name, std::string path, os::Descriptor memory) {
  const std::lock_guard lock(copies_mutex_);
  if (const auto old = copies_.find({circle, name}); old != copies_.end()) {
    close_in_background(std::move(old->second.memory));
  }
  if (memory) {
    copies_[{circle, name}] = {std::move(memory), std::move(path), attempt_};
  } else {
    copies_.erase({circle, name});
  }
}

const Vault::Copy* Vault::find(Circle circle, const std::string& name) const {
  const auto found = copies_.find({circle, name});
  return found == copies_.end() || found->second.attempt == attempt_ ? nullptr : &found->second;
}

std::vector<Vault::Copy> Vault::take_copies() {
  const std::lock_guard lock(copies_mutex_);
  std::vector<Copy> all;
  all.reserve(copies_.size());
  for (auto& [key, copy] : copies_) {
    all.push_back({std::move(copy.memory), copy.path});
  }
  return all;
}

}  // namespace instep::supervisor
