#include "instep/step/hand_over.hpp"

#include <algorithm>

namespace instep::step {

HandOver::Answer HandOver::offer(Holder holder, const journal::Offer& offer, os::Time now) {
  using Stage = journal::Offer::Stage;
  had_offer_ |= offer.stage != Stage::unable;
  if (offer.stage == Stage::given) {
    seal(offer.reach);
  }
  offer_is_sealed_ |= offer.stage != Stage::unable && offer.reach <= sealed_;
  if (offer.stage == Stage::unable || offer.reach <= sealed_ || !has(holder)) {
    remove(holder);
    return Answer::done;
  }
  State& own = holders_.at(holder);
  own.offered = offer.reach;
  if (offer.stage == Stage::interrupted) {
    begin(now);
    // Each first writes down where it stands, and one of them may be a step ahead.
    if (awaits_the_silent(now)) {
      return Answer::wait;
    }
  }
  const bool another_goes_first = std::ranges::any_of(holders_, [&](const auto& other) {
    const State& state = other.second;
    return other.first != holder && !overdue(state, now) &&
           (state.gives_since || state.offered > own.offered);
  });
  if (another_goes_first) {
    return Answer::wait;
  }
  own.gives_since = now;
  return Answer::give;
}

bool HandOver::unseal() {
  if (began_ || had_offer_) {
    return false;
  }
  sealed_ = journal::kFirstReach;
  return true;
}

bool HandOver::is_overtaken(Holder holder) const {
  const auto found = holders_.find(holder);
  return found != holders_.end() && found->second.gives_since && found->second.offered < sealed_;
}

bool HandOver::awaits_the_silent(os::Time now) const {
  const auto has_spoken = [](const auto& holder) { return holder.second.offered.has_value(); };
  const bool has_donor = offer_is_sealed_ || std::ranges::any_of(holders_, has_spoken);
  return began_ && now - *began_ < (has_donor ? kPatience : kLastPatience) &&
         !std::ranges::all_of(holders_, has_spoken);
}

bool HandOver::busy(os::Time now) const {
  // One that is told to give and never asks again counts as overdue in the end, too.
  const bool too_long = began_ && now - *began_ >= 3 * kTimeToGive;
  return !too_long && (awaits_the_silent(now) || std::ranges::any_of(holders_, [&](const auto& holder) {
                         return holder.second.offered > sealed_ && !overdue(holder.second, now);
                       }));
}

}  // namespace instep::step
