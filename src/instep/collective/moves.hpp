// The collectives that move data and do not interpret it.
#pragma once

#include <vector>

#include "instep/collective/algorithm.hpp"

namespace instep::collective {

// A rank offers one input to all who want it: broadcast, all_gather, gather, and with no data a barrier.
class Share final : public Algorithm {
 public:
  // `outputs` has an entry for each rank, which is empty if that rank's input is not wanted. It may itself
  // be empty. `wanted` says whether any other rank wants `input`.
  Share(Place place, Input input, std::vector<Output> outputs, bool wanted = true);

  [[nodiscard]] std::size_t rounds() const override { return pieces_in(input_.size(), place_.chunk_bytes); }
  void stage(const Round& round) override;
  void consume(const Round& round) override;

 private:
  Place place_;
  Input input_;
  std::vector<Output> outputs_;
  bool wanted_;
};

// A rank has an input for each peer: all_to_all and scatter.
class Deal final : public Algorithm {
 public:
  Deal(Place place, std::vector<Input> inputs, std::vector<Output> outputs);

  [[nodiscard]] std::size_t rounds() const override;
  void stage(const Round& round) override;
  void consume(const Round& round) override;

 private:
  Place place_;
  std::size_t lane_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
};

// An all_gather in which no rank knows the others' sizes beforehand, as for sparse tensors.
class Collect final : public Algorithm {
 public:
  Collect(Place place, Input input) : place_(place), input_(input) {}

  [[nodiscard]] std::size_t rounds() const override {
    return 1 + pieces_in(input_.size(), place_.chunk_bytes);
  }
  void stage(const Round& round) override;
  void consume(const Round& round) override;

  std::vector<std::vector<std::byte>>& results() { return results_; }

 private:
  Place place_;
  Input input_;
  std::vector<std::vector<std::byte>> results_;
};

// The part of staging that Deal and ReduceScatter have in common: a piece for each peer, in its lane.
void stage_lanes(const Round& round, Rank self, std::span<const Input> inputs, std::size_t lane);
std::size_t rounds_for_lanes(std::span<const Input> inputs, std::size_t lane);

}  // namespace instep::collective
