#include "instep/step/board.hpp"

#include <algorithm>

namespace instep::step {
namespace {

void raise_to(std::atomic<std::uint64_t>& word, std::uint64_t least) {
  for (std::uint64_t seen = word; seen < least && !word.compare_exchange_weak(seen, least);) {
  }
}

}  // namespace

Page::View Page::read(Number step) const {
  // Acquire: pairs with `show`.
  const std::uint64_t word = word_.load(std::memory_order_acquire);
  if (word / kStep * kStep != step * kStep) {
    return {};
  }
  return {.sealed = (word & kSealed) != 0,
          .spoiled = (word & kSpoiled) != 0,
          .warned = (word & kWarned) != 0,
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

void Board::ask_about(Number step) const { raise_to(header().asked_about, step); }

Stance Board::stance(Rank rank) const {
  const std::uint64_t word = page(rank, 0).stance_;
  return {word / 2, word % 2 != 0};
}

void Board::take_stance(Rank rank, Stance stance) const {
  page(rank, 0).stance_ = stance.point * 2 + (stance.objects ? 1 : 0);
  if (stance.objects) {
    raise_to(header().objected_at, stance.point);
  }
}

std::optional<bool> Board::all_object(std::uint64_t point) const {
  bool all = true;
  for (Rank rank = 0; rank < ranks_; ++rank) {
    const Stance its = stance(rank);
    if (its.point > point || (its.point == point && !its.objects)) {
      return false;
    }
    all &= its.point == point;
  }
  return all ? std::optional(true) : std::nullopt;
}

}  // namespace instep::step
