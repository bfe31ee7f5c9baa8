// What a supervisor and its link say to each other. The link is a process that reaches the store for it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace instep::cluster {

// Names a mailbox in the store. Each supervisor draws its own at random.
using HostId = std::uint64_t;
inline constexpr HostId kCoordinator = 0;

inline constexpr std::size_t kMaxLetterBytes = std::size_t{4} << 20U;

// Both ends are on one host, so this goes as it lies in memory. `size` bytes follow it.
struct LinkFrame {
  enum class Kind : std::uint32_t {
    letter,      // for the mailbox `number`; one that is too long comes cut to a byte over the limit
    generation,  // raise the store's to `number` from the one before, or else end and send nothing more
  };

  Kind kind = Kind::letter;
  std::uint32_t size = 0;
  std::uint64_t number = 0;
};

}  // namespace instep::cluster
