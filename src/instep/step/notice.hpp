// What a rank tells the others about a call that it makes in a step.
#pragma once

#include <compare>
#include <span>

#include "instep/journal/record.hpp"

namespace instep::step {

using journal::Rank;

// The n-th calls that a channel's parties make in a step belong together.
struct Channel {
  enum class Kind : std::uint8_t {
    collective,
    message,
    // DDP crashes on a wrong bucket order, so this is never drained: all parties make it, or none does.
    gated,
  };

  journal::GroupId group = journal::GroupId::none;
  Kind kind = Kind::collective;
  journal::Lane lane = journal::Lane::cpu;
  // Of a message. The ranks are the world's.
  Rank sender = 0;
  Rank receiver = 0;
  std::uint64_t tag = 0;

  auto operator<=>(const Channel&) const = default;
};

enum class Source : std::uint8_t { user, forward, backward };

struct Notice {
  Channel channel;
  Source source = Source::user;
  std::uint64_t fingerprint = 0;  // of what the parties must agree on
  std::uint64_t weight = 0;       // the parties' weights add up to zero
  std::uint64_t balance = 0;      // as does this, for an all_to_all
};

// `place` is the caller's index in `members`.
Notice notice_of(const journal::Record& record, std::span<const Rank> members, Rank place, bool in_backward);

}  // namespace instep::step
