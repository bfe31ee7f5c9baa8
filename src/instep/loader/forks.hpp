// Which children of this process may still read a batch. A fork does not copy shared memory, so a batch that
// a child has inherited must not be overwritten while that child lives.
#pragma once

#include <cstdint>

namespace instep::loader {

// How many times this process has forked since the first call.
std::uint64_t forks_so_far();

// Whether the child of any fork after the first `from`, and among the first `to`, is alive.
bool child_lives(std::uint64_t from, std::uint64_t to);

}  // namespace instep::loader
