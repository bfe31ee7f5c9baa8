// Picks the donor among the ranks that hold a Job's state, and says when they may be stopped.
#pragma once

#include <map>
#include <optional>

#include "instep/journal/protocol.hpp"
#include "instep/os/clock.hpp"

namespace instep::step {

class HandOver {
 public:
  using Holder = int;
  using Answer = journal::Offer::Answer;

  // How long a holder that has not spoken is waited for: if another can give, and if none can.
  static constexpr std::chrono::seconds kPatience{6};
  static constexpr std::chrono::seconds kLastPatience{60};
  static constexpr std::chrono::minutes kTimeToGive{10};

  // `sealed` is how far the newest copy reaches.
  explicit HandOver(journal::Reach sealed) : sealed_(sealed) {}

  void add(Holder holder) { holders_[holder] = {}; }
  // It has died, or has nothing to give.
  void remove(Holder holder) { holders_.erase(holder); }
  void seal(journal::Reach reach) { sealed_ = std::max(sealed_, reach); }
  // Returns whether the copy may be dropped. In a hand-over it may be a new one, or the last.
  [[nodiscard]] bool unseal();
  // The world has failed, and every holder is told so.
  void begin(os::Time now) { began_ = began_.value_or(now); }

  // A holder repeats its offer until the answer is not `wait`.
  Answer offer(Holder holder, const journal::Offer& offer, os::Time now);
  // While it is, no holder may be stopped.
  [[nodiscard]] bool busy(os::Time now) const;
  // It was passed over as it gave, and a newer copy has been sealed, which its own must not replace.
  [[nodiscard]] bool is_overtaken(Holder holder) const;
  [[nodiscard]] bool has(Holder holder) const { return holders_.contains(holder); }
  [[nodiscard]] bool empty() const { return holders_.empty(); }
  [[nodiscard]] journal::Reach sealed() const { return sealed_; }

 private:
  struct State {
    std::optional<journal::Reach> offered;
    std::optional<os::Time> gives_since;
  };

  [[nodiscard]] bool awaits_the_silent(os::Time now) const;
  static bool overdue(const State& state, os::Time now) {
    return state.gives_since && now - *state.gives_since >= kTimeToGive;
  }

  std::map<Holder, State> holders_;
  journal::Reach sealed_;
  std::optional<os::Time> began_;
  bool had_offer_ = false;
  bool offer_is_sealed_ = false;
};

}  // namespace instep::step
