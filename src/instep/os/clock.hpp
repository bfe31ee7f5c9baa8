// The one clock that every deadline uses. It is the same in all processes of a host.
#pragma once

#include <chrono>

namespace instep::os {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline constexpr Time kNever = Time::max();

// Saturates, since frameworks pass timeouts of thousands of days.
inline Time after(std::chrono::milliseconds timeout) {
  constexpr std::chrono::hours kCentury{24 * 365 * 100};
  return timeout >= kCentury ? kNever : Clock::now() + timeout;
}

}  // namespace instep::os
