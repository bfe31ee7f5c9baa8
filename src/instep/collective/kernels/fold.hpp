// The one body of all kernels. Each instruction set's file compiles it for its own `Set`, which gives
// `kVectorBytes` and the float16 conversions.
#pragma once

#include "instep/collective/kernels/formats.hpp"
#include "instep/collective/kernels/operations.hpp"

namespace instep::collective::kernels {
namespace {

using Sources = std::span<const std::byte* const>;

// Enough independent chains to hide an addition's latency, and to have several cache misses in flight.
constexpr std::size_t kUnroll = 4;

template <class Set, class Format, class Op>
struct Fold {
  static constexpr std::size_t kSize = sizeof(typename Format::Stored);
  static constexpr std::size_t kLanes =
      std::max<std::size_t>(Set::kVectorBytes / sizeof(typename Format::Value), 1);

  // Folds blocks of Vectors * N elements from `index` while they fit, and returns where it stopped.
  // A block is read whole before it is written, which lets a source be an output.
  template <std::size_t N, std::size_t Vectors, class Pointers>
  [[gnu::always_inline]] static std::size_t blocks(const Pointers& sources, std::byte* out, std::byte* copy,
                                                   std::size_t index, std::size_t count) {
    using Stored = Lanes<typename Format::Stored, N>;
    for (; count - index >= Vectors * N; index += Vectors * N) {
      const std::size_t offset = index * kSize;
      Lanes<typename Format::Value, N> totals[Vectors];
#pragma GCC unroll 4
      for (std::size_t v = 0; v < Vectors; ++v) {
        totals[v] = Format::template widen<N>(load<Stored>(sources[0] + offset + v * sizeof(Stored)));
      }
      for (std::size_t source = 1; source < sources.size(); ++source) {
#pragma GCC unroll 4
        for (std::size_t v = 0; v < Vectors; ++v) {
          const auto next = load<Stored>(sources[source] + offset + v * sizeof(Stored));
          totals[v] = Op::combine(totals[v], Format::template widen<N>(next));
        }
      }
#pragma GCC unroll 4
      for (std::size_t v = 0; v < Vectors; ++v) {
        const Stored result = Format::template narrow<N>(Op::finish(totals[v], sources.size()));
        store(out + offset + v * sizeof(Stored), result);
        if (copy != nullptr) {
          store(copy + offset + v * sizeof(Stored), result);
        }
      }
    }
    return index;
  }

  template <class Pointers>
  [[gnu::always_inline]] static void all(const Pointers& sources, std::byte* out, std::byte* copy,
                                         std::size_t count) {
    std::size_t index = 0;
    if constexpr (kLanes > 1) {
      index = blocks<kLanes, kUnroll>(sources, out, copy, index, count);
      index = blocks<kLanes, 1>(sources, out, copy, index, count);
    }
    blocks<1, 1>(sources, out, copy, index, count);
  }

  static void run(Sources sources, std::byte* out, std::byte* copy, std::size_t count) {
    all(sources, out, copy, count);
  }

  // With a local array of known length, the pointers stay in registers and the loop over them unrolls.
  template <std::size_t Count>
  static void run_fixed(Sources sources, std::byte* out, std::byte* copy, std::size_t count) {
    std::array<const std::byte*, Count> pointers;
    std::copy_n(sources.begin(), Count, pointers.begin());
    all(pointers, out, copy, count);
  }

  // The same results as `run`, for more code.
  static void run_unrolled(Sources sources, std::byte* out, std::byte* copy, std::size_t count) {
    static constexpr std::array<ReduceKernel, 9> kBySources = {run,          run,          run_fixed<2>,
                                                               run_fixed<3>, run_fixed<4>, run_fixed<5>,
                                                               run_fixed<6>, run_fixed<7>, run_fixed<8>};
    kBySources[sources.size() < kBySources.size() ? sources.size() : 0](sources, out, copy, count);
  }
};

template <class Set>
class TableOf {
  using DType = journal::DType;
  using ReduceOp = journal::ReduceOp;

 public:
  static consteval Table make() {
    Table table{};
    at(table, DType::boolean) = booleans();
    at(table, DType::uint8) = integers<std::uint8_t>();
    at(table, DType::int8) = integers<std::int8_t>();
    at(table, DType::uint16) = integers<std::uint16_t>();
    at(table, DType::int16) = integers<std::int16_t>();
    at(table, DType::uint32) = integers<std::uint32_t>();
    at(table, DType::int32) = integers<std::int32_t>();
    at(table, DType::uint64) = integers<std::uint64_t>();
    at(table, DType::int64) = integers<std::int64_t>();
    at(table, DType::float16) = floats<Float16<Set>>();
    at(table, DType::bfloat16) = floats<BFloat16>();
    at(table, DType::float32) = floats<Native<float>>();
    at(table, DType::float64) = floats<Native<double>>();
    // Gradients.
    at(at(table, DType::float32), ReduceOp::sum) = Fold<Set, Native<float>, Sum>::run_unrolled;
    return table;
  }

 private:
  template <class Array, class Key>
  static constexpr typename Array::reference at(Array& array, Key key) {
    return array[static_cast<std::size_t>(key)];
  }

  static constexpr Row booleans() {
    Row row{};
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max, ReduceOp::bor}) {
      at(row, op) = Fold<Set, Boolean, Or>::run;
    }
    for (const ReduceOp op : {ReduceOp::product, ReduceOp::min, ReduceOp::band}) {
      at(row, op) = Fold<Set, Boolean, And>::run;
    }
    at(row, ReduceOp::bxor) = Fold<Set, Boolean, Xor>::run;
    return row;
  }

  template <class T>
  static constexpr Row integers() {
    // Unsigned arithmetic wraps, and gives the bits that two's complement would.
    using Bits = Native<std::make_unsigned_t<T>>;
    Row row{};
    at(row, ReduceOp::sum) = Fold<Set, Bits, Sum>::run;
    at(row, ReduceOp::avg) = Fold<Set, Bits, Average<T>>::run;
    at(row, ReduceOp::product) = Fold<Set, Bits, Product>::run;
    at(row, ReduceOp::min) = Fold<Set, Native<T>, Min>::run;
    at(row, ReduceOp::max) = Fold<Set, Native<T>, Max>::run;
    at(row, ReduceOp::band) = Fold<Set, Bits, And>::run;
    at(row, ReduceOp::bor) = Fold<Set, Bits, Or>::run;
    at(row, ReduceOp::bxor) = Fold<Set, Bits, Xor>::run;
    return row;
  }

  template <class Format>
  static constexpr Row floats() {
    Row row{};
    at(row, ReduceOp::sum) = Fold<Set, Format, Sum>::run;
    at(row, ReduceOp::avg) = Fold<Set, Format, Average<typename Format::Value>>::run;
    at(row, ReduceOp::product) = Fold<Set, Format, Product>::run;
    at(row, ReduceOp::min) = Fold<Set, Format, Min>::run;
    at(row, ReduceOp::max) = Fold<Set, Format, Max>::run;
    return row;
  }
};

}  // namespace
}  // namespace instep::collective::kernels
