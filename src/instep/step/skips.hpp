// Decides when lost steps are too many. Every rank sees the same steps, and so comes to the same end.
#pragma once

#include <cstdint>
#include <deque>

namespace instep::step {

class Skips {
 public:
  static constexpr std::uint64_t kWindow = 1000;
  static constexpr std::uint64_t kToleratedInWindow = kWindow / 100;

  enum class Reaction : std::uint8_t { go_on, warn, give_up };

  explicit Skips(std::uint64_t max_in_a_row) : max_in_a_row_(max_in_a_row) {}

  // `committed` is the number of steps that had been committed when this one was lost.
  Reaction add(std::uint64_t committed) {
    in_a_row_ = committed == committed_ ? in_a_row_ + 1 : 1;
    committed_ = committed;
    const std::uint64_t step = committed + ++total_;
    recent_.push_back(step);
    while (recent_.front() + kWindow <= step) {
      recent_.pop_front();
    }
    if (in_a_row_ > max_in_a_row_) {
      return Reaction::give_up;
    }
    if (recent_.size() <= kToleratedInWindow || step < quiet_until_) {
      return Reaction::go_on;
    }
    quiet_until_ = step + kWindow;
    return Reaction::warn;
  }

  [[nodiscard]] std::uint64_t in_a_row() const { return in_a_row_; }
  [[nodiscard]] std::uint64_t in_window() const { return recent_.size(); }

 private:
  std::uint64_t max_in_a_row_;
  std::uint64_t committed_ = 0;
  std::uint64_t in_a_row_ = 0;
  std::uint64_t total_ = 0;
  std::uint64_t quiet_until_ = 0;
  std::deque<std::uint64_t> recent_;
};

}  // namespace instep::step
