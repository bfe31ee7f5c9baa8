// How many seeded schedules a simulation runs.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace instep::step {

inline std::uint64_t schedule_count() {
  const char* wanted = std::getenv("INSTEP_SCHEDULES");  // NOLINT(concurrency-mt-unsafe): one thread
  return wanted == nullptr ? 3000 : std::stoull(wanted);
}

}  // namespace instep::step
