#include "instep/step/board.hpp"

#include <algorithm>

namespace instep::step {

Page::View Page::read(Number step) const {
  // Acquire: pairs with `show`.
  const std::uint64_t word = word_.load(std::memory_order_acquire);
  if (word / kStep * kStep != step * kStep) {
    return {};
  }
  return {.sealed = (word & kSealed) != 0,
          .spoiled = (word & kSpoiled) != 0,
          .vote = (word & kVoted) != 0 ? &vote_ : nullptr,
          .log = {log_, word % kSealed}};
}

void Page::begin(Number step) { show(step * kStep); }

void Page::append(std::string_view head, std::string_view rest) {
  const std::uint64_t word = own_word();
  const std::size_t length = word % kSealed;
  if ((word & kSpoiled) != 0 || length + head.size() + rest.size() > kLogBytes) {
    return spoil();
  }
  std::ranges::copy(rest, std::ranges::copy(head, log_ + length).out);
  show(word + head.size() + rest.size());
}

void Page::seal(const Vote& vote) {
  vote_ = vote;
  add(kSealed | kVoted);
}

Decision Board::decision(Number step) const {
  // Acquire: whoever sees a decision also sees the pages that it rests on.
  const std::uint64_t word = word_of(step).load(std::memory_order_acquire);
  return word / 4 == step ? static_cast<Decision>(word % 4) : Decision::none;
}

bool Board::decide(Number step, Decision decision) const {
  // Relaxed: the exchange checks it again.
  std::uint64_t word = word_of(step).load(std::memory_order_relaxed);
  // Release: pairs with `decision`.
  return word / 4 != step &&
         word_of(step).compare_exchange_strong(word, step * 4 + static_cast<std::uint64_t>(decision),
                                               std::memory_order_release, std::memory_order_relaxed);
}

}  // namespace instep::step
