// The description of one call, and what must agree between the ranks that make it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "instep/journal/element.hpp"

namespace instep::journal {

using Rank = std::int32_t;
inline constexpr Rank kAnyRank = -1;

enum class Op : std::uint8_t {
  barrier,
  monitored_barrier,
  broadcast,
  all_reduce,
  sparse_all_reduce,
  reduce,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  send,
  recv,
  init_process_group,
  new_group,
  // A Job's own calls.
  job_start,
  job_epoch,
  job_loop,
  job_first_batch,
  job_batch,
  job_filler,
  job_step,
  job_save,
  job_once,
  job_evaluate,
  job_metrics,
};

struct Call {
  Op op = Op::barrier;
  DType dtype = DType::bytes;
  ReduceOp reduce = ReduceOp::none;
  bool uneven = false;      // the ranks' parts differ in size
  Rank root = 0;            // within the group; the peer of a send or recv
  std::uint64_t count = 0;  // elements of one rank's part; of all parts where they are uneven
  // A digest of the parts' sizes, where `count` does not give them. For all_to_all it is this rank's
  // `balance`, and for send and recv the tag, with kDeviceMessage if the tensor is on a device.
  std::uint64_t parts = 0;

  [[nodiscard]] std::uint64_t bytes() const { return count * size_of(dtype); }
  [[nodiscard]] bool point_to_point() const { return op == Op::send || op == Op::recv; }
  bool operator==(const Call&) const = default;
};
static_assert(sizeof(Call) == 24);

// A device's messages may take another backend than the CPU's, and overtake them.
inline constexpr std::uint64_t kDeviceMessage = std::uint64_t{1} << 32U;

enum class Agreement : std::uint8_t {
  same,
  other_dtype,  // the same bytes are moved, which stock PyTorch runs; it gets a warning
  mismatch,
};

// Two ranks' calls of one number, or a send and its recv in that order.
Agreement compare(const Call& first, const Call& second);

// Equal for collectives that `compare` accepts.
std::uint64_t fingerprint(const Call& call);

std::uint64_t digest(std::uint64_t seed, std::uint64_t value);

// A rank knows only its own splits of an all_to_all. The balances of all ranks add up to zero if each
// sends every peer the bytes that the peer expects, and otherwise with a chance of one in 2^64.
std::uint64_t balance(Rank rank, std::span<const std::uint64_t> sent,
                      std::span<const std::uint64_t> expected);

std::string_view name_of(const Op& op);

// Such as "all_reduce float32[9]". `root` is the rank to show, as the user numbers it.
std::string describe(const Call& call, Rank root);

}  // namespace instep::journal
