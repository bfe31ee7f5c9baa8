#include "instep/collective/reductions.hpp"

#include <array>
#include <stdexcept>
#include <string>

#include "instep/collective/moves.hpp"

namespace instep::collective {
namespace {

// Up to this much read by each rank, a second round costs more than the arithmetic that it saves.
constexpr std::size_t kWholeBytes = 2048;

// Reduces `own` with what each peer has at `locate(its slot)`.
template <typename Locate>
void fold(const Round& round, const Place& place, const Reducer& reducer, Input own, std::byte* out,
          std::byte* copy, Locate locate) {
  if (own.empty()) {
    return;
  }
  std::array<const std::byte*, kMaxRanks> sources;  // NOLINT(*-member-init): filled as far as it is read
  for (Rank rank = 0; rank < place.ranks; ++rank) {
    sources[rank] = rank == place.rank ? own.data() : locate(round.slot(rank));
  }
  reducer.kernel(std::span(sources).first(place.ranks), out, copy, own.size() / reducer.element_bytes);
}

}  // namespace

Reducer::Reducer(const journal::DType& dtype, const journal::ReduceOp& op)
    : kernel(find_kernel(dtype, op)), element_bytes(journal::size_of(dtype)) {
  if (kernel == nullptr) {
    throw std::invalid_argument("Cannot use ReduceOp." + std::string(name_of(op)) + " with dtype " +
                                std::string(name_of(dtype)));
  }
}

AllReduce::AllReduce(Place place, Output data, Reducer reducer, Rank root)
    : place_(place), data_(data), reducer_(reducer), root_(root) {
  if (data.size() * (place.ranks - 1) > kWholeBytes) {
    const std::size_t even = pieces_in(data.size(), place.ranks * os::kCacheLine) * os::kCacheLine;
    lane_ = std::min(even, place.lane_of(place.chunk_bytes));
  }
}

std::size_t AllReduce::rounds() const {
  if (place_.ranks == 1) {
    return 1;
  }
  return lane_ == 0 ? 1 : pieces_in(data_.size(), lane_ * place_.ranks) + kLead + 1;
}

Output AllReduce::slice(std::size_t chunk, Rank rank) const {
  return piece_of(data_, chunk * place_.ranks + rank, lane_);
}

void AllReduce::stage(const Round& round) {
  Slot& slot = round.slot(place_.rank);
  if (lane_ == 0) {
    copy_bytes(slot.data(data_.size()), data_.data(), place_.ranks == 1 ? 0 : data_.size());
    return;
  }
  for (Rank rank = 0; rank < place_.ranks; ++rank) {
    if (rank != place_.rank) {
      const Output piece = slice(round.index, rank);
      copy_bytes(slot.data() + rank * lane_, piece.data(), piece.size());
    }
  }
}

void AllReduce::consume(const Round& round) {
  if (lane_ == 0) {
    reduce_whole(round);
    return;
  }
  reduce_slice(round);
  if (round.index > kLead && wants_result()) {
    gather_slices(round);
  }
}

void AllReduce::reduce_whole(const Round& round) {
  if (wants_result()) {
    fold(round, place_, reducer_, data_, data_.data(), nullptr,
         [&](Slot& slot) { return slot.data(data_.size()); });
  }
}

// Each peer gets the result in place of the input that it staged. A cache line then carries data in both
// directions and is never shared, which is several times faster than publishing the result in other lines.
void AllReduce::reduce_slice(const Round& round) {
  const auto locate = [&](Slot& slot) { return slot.data() + place_.rank * lane_; };
  const auto place_of = [&](Rank rank) {
    return rank == place_.rank ? slice(round.index, rank).data() : locate(round.slot(rank));
  };
  const Output own = slice(round.index, place_.rank);
  if (root_ != journal::kAnyRank) {
    fold(round, place_, reducer_, own, place_of(root_), nullptr, locate);
    return;
  }
  const Rank next = (place_.rank + 1) % place_.ranks;
  fold(round, place_, reducer_, own, own.data(), place_of(next), locate);
  for (Rank rank = 0; rank < place_.ranks; ++rank) {
    if (rank != next) {
      copy_bytes(place_of(rank), own.data(), own.size());
    }
  }
}

// A peer that has published this round has finished with the round that is kLead + 1 older.
void AllReduce::gather_slices(const Round& round) {
  std::byte* results = round.segment.slot(place_.rank, round.number - kLead - 1).data();
  for (Rank rank = 0; rank < place_.ranks; ++rank) {
    if (rank != place_.rank) {
      const Output piece = slice(round.index - kLead - 1, rank);
      copy_bytes(piece.data(), results + rank * lane_, piece.size());
    }
  }
}

ReduceScatter::ReduceScatter(Place place, std::vector<Input> inputs, Output output, Reducer reducer)
    : place_(place),
      lane_(place.lane_of(place.chunk_bytes)),
      inputs_(std::move(inputs)),
      output_(output),
      reducer_(reducer) {}

std::size_t ReduceScatter::rounds() const { return rounds_for_lanes(inputs_, lane_); }

void ReduceScatter::stage(const Round& round) { stage_lanes(round, place_.rank, inputs_, lane_); }

void ReduceScatter::consume(const Round& round) {
  fold(round, place_, reducer_, piece_of(inputs_[place_.rank], round.index, lane_),
       piece_of(output_, round.index, lane_).data(), nullptr,
       [&](Slot& slot) { return slot.data() + place_.rank * lane_; });
}

}  // namespace instep::collective
