// Why a call did not finish.
#pragma once

#include <cstdint>
#include <vector>

#include "instep/journal/call.hpp"

namespace instep::collective {

using journal::Rank;

enum class Reason : std::uint32_t {
  none,
  mismatch,   // `rank` made another call
  departed,   // `rank` ended, or destroyed the group
  timed_out,  // `rank` gave up waiting
  verdict,    // the supervisor ended the group
  closed,     // this rank destroyed the group
  no_memory,  // `rank` could not allocate the result
  cut_off,    // `rank` could not exchange data with another host
};

struct alignas(8) Cause {
  Reason reason = Reason::none;
  Rank rank = 0;

  explicit operator bool() const { return reason != Reason::none; }
};

struct Failure {
  Cause cause;
  std::vector<Rank> missing;  // the ranks that a collective was still waiting for
};

}  // namespace instep::collective
