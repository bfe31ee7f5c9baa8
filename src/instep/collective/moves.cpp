#include "instep/collective/moves.hpp"

#include <cstring>

namespace instep::collective {

Share::Share(Place place, Input input, std::vector<Output> outputs, bool wanted)
    : place_(place), input_(input), outputs_(std::move(outputs)), wanted_(wanted && place.ranks > 1) {}

void Share::stage(const Round& round) {
  if (wanted_) {
    const Input piece = piece_of(input_, round.index, place_.chunk_bytes);
    round.segment.publish(round.slot(place_.rank).data(piece.size()), piece);
  }
}

void Share::consume(const Round& round) {
  for (Rank rank = 0; rank < std::ssize(outputs_); ++rank) {
    const Output piece = piece_of(outputs_[rank], round.index, place_.chunk_bytes);
    const std::byte* source = rank == place_.rank ? piece_of(input_, round.index, place_.chunk_bytes).data()
                                                  : round.slot(rank).data(piece.size());
    copy_bytes(piece.data(), source, piece.size());
  }
}

void stage_lanes(const Round& round, Rank self, std::span<const Input> inputs, std::size_t lane) {
  for (Rank rank = 0; rank < std::ssize(inputs); ++rank) {
    if (rank != self) {
      round.segment.publish(round.slot(self).data() + rank * lane, piece_of(inputs[rank], round.index, lane));
    }
  }
}

std::size_t rounds_for_lanes(std::span<const Input> inputs, std::size_t lane) {
  std::size_t longest = 0;
  for (const Input& input : inputs) {
    longest = std::max(longest, input.size());
  }
  return pieces_in(longest, lane);
}

Deal::Deal(Place place, std::vector<Input> inputs, std::vector<Output> outputs)
    : place_(place),
      lane_(place.lane_of(place.chunk_bytes)),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)) {}

std::size_t Deal::rounds() const { return rounds_for_lanes(inputs_, lane_); }

void Deal::stage(const Round& round) { stage_lanes(round, place_.rank, inputs_, lane_); }

void Deal::consume(const Round& round) {
  for (Rank rank = 0; rank < place_.ranks; ++rank) {
    const Output piece = piece_of(outputs_[rank], round.index, lane_);
    const std::byte* source = rank == place_.rank ? piece_of(inputs_[rank], round.index, lane_).data()
                                                  : round.slot(rank).data() + place_.rank * lane_;
    copy_bytes(piece.data(), source, piece.size());
  }
}

void Collect::stage(const Round& round) {
  Slot& slot = round.slot(place_.rank);
  if (round.index == 0) {
    const std::size_t bytes = input_.size();
    std::memcpy(slot.tiny, &bytes, sizeof(bytes));
    return;
  }
  round.segment.publish(slot.data(), piece_of(input_, round.index - 1, place_.chunk_bytes));
}

void Collect::consume(const Round& round) {
  for (Rank rank = 0; rank < place_.ranks; ++rank) {
    if (round.index == 0) {
      std::size_t bytes = 0;
      std::memcpy(&bytes, round.slot(rank).tiny, sizeof(bytes));
      results_.emplace_back(bytes);
    } else {
      const Output piece = piece_of(Output(results_[rank]), round.index - 1, place_.chunk_bytes);
      copy_bytes(piece.data(), round.slot(rank).data(), piece.size());
    }
  }
}

}  // namespace instep::collective
