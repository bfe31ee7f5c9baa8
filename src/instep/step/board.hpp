// The shared memory through which a world's ranks decide their steps. Where the world spans hosts, each has a
// board, on which the pages of other hosts' ranks are mirrors.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "instep/journal/call.hpp"
#include "instep/os/bell.hpp"
#include "instep/os/shared_memory.hpp"

namespace instep::step {

using journal::Rank;

// Counts steps from 1, the lost ones too.
using Number = std::uint64_t;

enum class Decision : std::uint8_t {
  none,
  committed,
  lost,
  retracted,  // the votes match, but a rank could not keep the promise on which the step began
};

struct Vote {
  std::uint64_t calls = 0;       // the votes of all ranks add up to zero if their calls match
  std::uint64_t optimizers = 0;  // a digest of those that update
  std::uint32_t updates = 0;
  // These serve across hosts, where the votes stand in for the meeting at the next resume point.
  bool promises = false;      // the rank expects to go on there, with a batch
  bool retracts = false;      // it has come to this step only since the others had gone on
  std::uint64_t history = 0;  // as in `Standing`
};

// What a rank has done at the last promised resume point. Those count from 1.
struct Stance {
  std::uint64_t point = 0;
  bool objects = false;  // it cannot keep its promise, and waits

  bool operator==(const Stance&) const = default;
};

// What one rank shows of one step. Only that rank writes it, or one thread for it.
class Page {
 public:
  static constexpr std::size_t kLogBytes = std::size_t{4} << 20U;

  struct View {
    bool sealed = false;   // the rank will make no further call
    bool spoiled = false;  // the log does not show what the rank has done
    bool warned = false;   // of a mirror: the rank's own board has the step as lost
    const Vote* vote = nullptr;
    std::string_view log;
  };

  // Empty while the rank has not begun the step.
  [[nodiscard]] View read(Number step) const;

  [[nodiscard]] bool shows(Number step) const { return own_word() / kStep * kStep == step * kStep; }

  void begin(Number step);
  // Spoils a page that is full.
  void append(std::string_view head, std::string_view rest);
  void spoil() { add(kSpoiled); }
  void note_warned() { add(kWarned); }
  void seal() { add(kSealed); }
  void seal(const Vote& vote);

 private:
  friend class Board;

  // The word holds the log's length, then these flags, then the low bits of the step's number.
  static constexpr std::uint64_t kSealed = std::uint64_t{1} << 24U;
  static constexpr std::uint64_t kVoted = kSealed << 1U;
  static constexpr std::uint64_t kSpoiled = kSealed << 2U;
  static constexpr std::uint64_t kWarned = kSealed << 3U;
  static constexpr std::uint64_t kStep = kSealed << 4U;
  static_assert(kLogBytes < kSealed);

  // Relaxed: only this rank writes it.
  [[nodiscard]] std::uint64_t own_word() const { return word_.load(std::memory_order_relaxed); }
  // Release: publishes the log and the vote.
  void show(std::uint64_t word) { word_.store(word, std::memory_order_release); }
  void add(std::uint64_t flags) { show(own_word() | flags); }

  alignas(2 * os::kCacheLine) std::atomic<std::uint64_t> word_;
  Vote vote_;
  std::atomic<std::uint64_t> stance_;  // on a rank's first page: twice the point, plus one if it objects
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

  // The rest serves across hosts. Its accesses are rare, and sequentially consistent.

  // The latest step whose undecided calls a rank has asked to see.
  [[nodiscard]] Number asked_about() const { return header().asked_about; }
  void ask_about(Number step) const;

  [[nodiscard]] Stance stance(Rank rank) const;
  void take_stance(Rank rank, Stance stance) const;
  // The latest promised point at which a rank has objected.
  [[nodiscard]] std::uint64_t objected_at() const { return header().objected_at; }
  // For a rank that objects. Nothing until all do, or one has gone on.
  [[nodiscard]] std::optional<bool> all_object(std::uint64_t point) const;

  // Rung when a rank that is busy elsewhere may have news for the other hosts.
  [[nodiscard]] os::Bell& alarm() const { return header().alarm; }

 private:
  struct alignas(Page) Header {
    std::atomic<std::uint64_t> decisions[2];  // a step's number times four, plus its decision
    std::atomic<Number> asked_about;
    std::atomic<std::uint64_t> objected_at;
    os::Bell alarm;
  };

  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  [[nodiscard]] std::atomic<std::uint64_t>& word_of(Number step) const {
    return header().decisions[step % 2];
  }

  std::byte* memory_;
  int ranks_;
};

}  // namespace instep::step
