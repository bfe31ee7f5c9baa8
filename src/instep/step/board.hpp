// The shared memory through which a world's ranks decide their steps.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "instep/journal/call.hpp"
#include "instep/os/shared_memory.hpp"

namespace instep::step {

using journal::Rank;

// Counts steps from 1, the lost ones too.
using Number = std::uint64_t;

enum class Decision : std::uint8_t { none, committed, lost };

struct Vote {
  std::uint64_t calls = 0;       // the votes of all ranks add up to zero if their calls match
  std::uint64_t optimizers = 0;  // a digest of those that update
  std::uint32_t updates = 0;
};

// What one rank shows of one step. Only that rank writes it.
class Page {
 public:
  static constexpr std::size_t kLogBytes = std::size_t{4} << 20U;

  struct View {
    bool sealed = false;   // the rank will make no further call
    bool spoiled = false;  // the log does not show what the rank has done
    const Vote* vote = nullptr;
    std::string_view log;
  };

  // Empty while the rank has not begun the step.
  [[nodiscard]] View read(Number step) const;

  void begin(Number step);
  // Spoils a page that is full.
  void append(std::string_view head, std::string_view rest);
  void spoil() { add(kSpoiled); }
  void seal() { add(kSealed); }
  void seal(const Vote& vote);

 private:
  // The word holds the log's length, then these flags, then the low bits of the step's number.
  static constexpr std::uint64_t kSealed = std::uint64_t{1} << 24U;
  static constexpr std::uint64_t kVoted = kSealed << 1U;
  static constexpr std::uint64_t kSpoiled = kSealed << 2U;
  static constexpr std::uint64_t kStep = kSealed << 3U;
  static_assert(kLogBytes < kSealed);

  // Relaxed: only this rank writes it.
  [[nodiscard]] std::uint64_t own_word() const { return word_.load(std::memory_order_relaxed); }
  // Release: publishes the log and the vote.
  void show(std::uint64_t word) { word_.store(word, std::memory_order_release); }
  void add(std::uint64_t flags) { show(own_word() | flags); }

  alignas(2 * os::kCacheLine) std::atomic<std::uint64_t> word_;
  Vote vote_;
  char log_[kLogBytes];
};

// A view of zeroed memory. Its version is the journal's. Steps alternate between two sets of pages, since a
// rank can be one step ahead of another, and no more.
class Board {
 public:
  static std::size_t bytes_for(int ranks) { return sizeof(Header) + 2 * sizeof(Page) * ranks; }
  Board(std::byte* memory, int ranks) : memory_(memory), ranks_(ranks) {}

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] Page& page(Rank rank, Number step) const {
    return reinterpret_cast<Page*>(memory_ + sizeof(Header))[step % 2 * ranks_ + rank];
  }

  [[nodiscard]] Decision decision(Number step) const;
  // A step is decided once. Returns whether this call did it.
  [[nodiscard]] bool decide(Number step, Decision decision) const;

 private:
  struct alignas(Page) Header {
    std::atomic<std::uint64_t> decisions[2];  // a step's number times four, plus its decision
  };

  [[nodiscard]] std::atomic<std::uint64_t>& word_of(Number step) const {
    return reinterpret_cast<Header*>(memory_)->decisions[step % 2];
  }

  std::byte* memory_;
  int ranks_;
};

}  // namespace instep::step
