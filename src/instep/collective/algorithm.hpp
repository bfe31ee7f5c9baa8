// A collective as a series of rounds. In each, every rank fills its slot and then reads the others'.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "instep/collective/segment.hpp"

namespace instep::collective {

using Input = std::span<const std::byte>;
using Output = std::span<std::byte>;

// A rank's place in its group, which is all that an algorithm needs to plan its rounds.
struct Place {
  Rank rank;
  int ranks;
  std::size_t chunk_bytes;

  // Each rank's share when `bytes` are dealt out, in whole cache lines.
  [[nodiscard]] std::size_t lane_of(std::size_t bytes) const {
    return bytes / static_cast<std::size_t>(ranks) / os::kCacheLine * os::kCacheLine;
  }
};

struct Round {
  const Segment& segment;
  std::uint32_t number;  // in the group
  std::uint32_t index;   // in the call

  [[nodiscard]] Slot& slot(Rank rank) const { return segment.slot(rank, number); }
};

struct Readiness {
  bool ready = true;
  Cause failure;  // why it never will be
};

class Algorithm {
 public:
  Algorithm() = default;
  Algorithm(const Algorithm&) = delete;
  Algorithm& operator=(const Algorithm&) = delete;
  virtual ~Algorithm() = default;

  // Runs when the algorithm's turn has come, and again at each ring of the rank's bell until it is ready.
  virtual Readiness prepare() { return {}; }
  // How many rounds this rank needs. The call takes as many as the neediest rank.
  [[nodiscard]] virtual std::size_t rounds() const = 0;
  // Fills this rank's slot. It runs up to kLead rounds ahead of `consume`.
  virtual void stage(const Round& round) = 0;
  // Runs once all ranks have staged the round, and never before their calls have been compared.
  virtual void consume(const Round& round) = 0;
};

inline std::size_t pieces_in(std::size_t bytes, std::size_t piece) { return (bytes + piece - 1) / piece; }

// The piece numbered `index`; it is empty past the end.
template <typename Byte>
std::span<Byte> piece_of(std::span<Byte> whole, std::size_t index, std::size_t piece) {
  const std::size_t begin = std::min(whole.size(), index * piece);
  return whole.subspan(begin, std::min(piece, whole.size() - begin));
}

inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (to != from && bytes != 0) {
    std::copy_n(from, bytes, to);
  }
}

}  // namespace instep::collective
