// The collectives that reduce. Every element is folded in rank order, whichever rank computes it.
#pragma once

#include <vector>

#include "instep/collective/algorithm.hpp"
#include "instep/collective/kernels/reduce.hpp"

namespace instep::collective {

struct Reducer {
  // Throws std::invalid_argument where the operation has no meaning for the type.
  Reducer(const journal::DType& dtype, const journal::ReduceOp& op);

  ReduceKernel kernel;
  std::size_t element_bytes;
};

// In place. With a `root`, only that rank's data changes.
class AllReduce final : public Algorithm {
 public:
  AllReduce(Place place, Output data, Reducer reducer, Rank root = journal::kAnyRank);

  [[nodiscard]] std::size_t rounds() const override;
  void stage(const Round& round) override;
  void consume(const Round& round) override;

 private:
  // Small data: every rank stages all of it, and reduces all of it.
  void reduce_whole(const Round& round);
  // Large data: every rank reduces its own slice of each chunk, and hands the result back.
  void reduce_slice(const Round& round);
  void gather_slices(const Round& round);
  [[nodiscard]] bool wants_result() const { return root_ == journal::kAnyRank || root_ == place_.rank; }
  [[nodiscard]] Output slice(std::size_t chunk, Rank rank) const;

  Place place_;
  Output data_;
  Reducer reducer_;
  Rank root_;
  std::size_t lane_ = 0;  // the size of a slice; 0 where the data is small
};

// Rank r gets the reduction of every rank's `inputs[r]`.
class ReduceScatter final : public Algorithm {
 public:
  ReduceScatter(Place place, std::vector<Input> inputs, Output output, Reducer reducer);

  [[nodiscard]] std::size_t rounds() const override;
  void stage(const Round& round) override;
  void consume(const Round& round) override;

 private:
  Place place_;
  std::size_t lane_;
  std::vector<Input> inputs_;
  Output output_;
  Reducer reducer_;
};

}  // namespace instep::collective
