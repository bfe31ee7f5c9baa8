// What the ranks do next, from where each of them stands between two steps.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "instep/journal/call.hpp"

namespace instep::step {

struct Standing {
  std::uint64_t history = 0;  // a digest of what must have been the same on all ranks
  std::uint32_t batches = 0;  // in hand: none once the rank has run out, and several to accumulate
  bool has_filler = false;
  bool stops = false;
  std::uint8_t signal = 0;  // that has asked the rank to save and exit
  bool pauses = false;      // its supervisor wants to take a new host in
};

struct Plan {
  enum class Kind : std::uint8_t { even, uneven, ran_out, stop, signalled, paused, diverged };

  Kind kind = Kind::even;
  // For an uneven step.
  std::vector<journal::Rank> real;  // the ranks with a batch of their own; the first lends it
  bool needs_loan = false;
  std::uint32_t filler_length = 0;
  int signal = 0;
};

Plan plan_for(std::span<const Standing> ranks);

}  // namespace instep::step
