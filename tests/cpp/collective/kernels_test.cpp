#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <string>

#include "collective/kernels_reference.hpp"
#include "instep/collective/kernels/reduce.hpp"

namespace instep::collective {
namespace {

using journal::DType;
using journal::ReduceOp;
using reference::Bits;
using Elements = std::vector<Bits>;
using Inputs = std::vector<Elements>;  // one entry a source
using Bytes = std::vector<std::byte>;

struct Case {
  DType dtype;
  ReduceOp op;

  std::string name() const { return std::string(name_of(dtype)) + " " + std::string(name_of(op)); }
};

bool has_meaning(Case c) {
  if (c.dtype > DType::float64 || c.op == ReduceOp::none || c.op >= ReduceOp::premul_sum) {
    return false;
  }
  const bool bitwise = c.op == ReduceOp::band || c.op == ReduceOp::bor || c.op == ReduceOp::bxor;
  return c.dtype == DType::boolean ? c.op != ReduceOp::avg : !(bitwise && reference::is_float(c.dtype));
}

// Includes a type and an operation beyond the last.
std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (int dtype = 0; dtype <= static_cast<int>(DType::bytes) + 1; ++dtype) {
    for (int op = 0; op <= static_cast<int>(ReduceOp::premul_sum) + 1; ++op) {
      cases.push_back({static_cast<DType>(dtype), static_cast<ReduceOp>(op)});
    }
  }
  return cases;
}

std::vector<Case> meaningful_cases() {
  std::vector<Case> cases = all_cases();
  std::erase_if(cases, [](Case c) { return !has_meaning(c); });
  return cases;
}

Elements special_values(DType dtype) {
  const Bits top = Bits{1} << (8 * size_of(dtype) - 1);
  Elements values = {0, 1, 2, top - 1};
  if (reference::is_float(dtype)) {
    const auto f = reference::format_of(dtype);
    values.insert(values.end(), {f.least_normal() - 1, f.least_normal(), f.encode(0.5), f.encode(1),
                                 f.infinity() - 1, f.infinity(), f.infinity() + 1, f.nan(), f.nan() + 5});
  }
  for (const Bits value : Elements(values)) {
    values.push_back(value | top);
  }
  return values;
}

// Floats are mostly of like size, since only then does the order of a sum show.
Inputs random_inputs(DType dtype, std::size_t sources, std::size_t count) {
  std::mt19937_64 random(sources * 1000 + count);
  const auto draw = [&]() -> Bits {
    if (dtype == DType::boolean && random() % 2 == 0) {
      return 0;
    }
    if (reference::is_float(dtype) && random() % (4 * sources) != 0) {
      return reference::format_of(dtype).encode(std::ldexp(static_cast<std::int64_t>(random()), -62));
    }
    return random() >> (64 - 8 * size_of(dtype));
  };
  Inputs inputs(sources, Elements(count));
  for (Elements& source : inputs) {
    std::ranges::generate(source, draw);
  }
  return inputs;
}

Bytes pack(DType dtype, const Elements& elements) {
  const std::size_t size = size_of(dtype);
  Bytes bytes(elements.size() * size);
  for (std::size_t i = 0; i < elements.size(); ++i) {
    std::memcpy(&bytes[i * size], &elements[i], size);
  }
  return bytes;
}

// Sources as they lie in memory.
struct Buffers {
  std::vector<Bytes> sources;

  Buffers(DType dtype, const Inputs& inputs) {
    for (const Elements& source : inputs) {
      sources.push_back(pack(dtype, source));
    }
  }

  std::vector<const std::byte*> from(std::size_t offset) const {
    std::vector<const std::byte*> pointers;
    for (const Bytes& source : sources) {
      pointers.push_back(source.data() + offset);
    }
    return pointers;
  }
};

Bytes reduce(Case c, InstructionSet set, const Inputs& inputs) {
  const Buffers buffers(c.dtype, inputs);
  Bytes out(buffers.sources[0].size());
  find_kernel(c.dtype, c.op, set)(buffers.from(0), out.data(), nullptr, inputs[0].size());
  return out;
}

testing::AssertionResult all_sets_give(const Elements& expected, Case c, const Inputs& inputs) {
  const Bytes bytes = pack(c.dtype, expected);
  for (const InstructionSet set : supported_instruction_sets()) {
    if (const Bytes actual = reduce(c, set, inputs); actual != bytes) {
      const std::size_t byte = std::ranges::mismatch(actual, bytes).in1 - actual.begin();
      return testing::AssertionFailure() << name_of(set) << " " << c.name() << " of " << inputs.size()
                                         << " sources is wrong at element " << byte / size_of(c.dtype);
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult all_sets_match_reference(Case c, const Inputs& inputs) {
  Elements expected(inputs[0].size());
  Elements column(inputs.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    std::ranges::transform(inputs, column.begin(), [i](const Elements& source) { return source[i]; });
    expected[i] = reference::fold(c.dtype, c.op, column);
  }
  return all_sets_give(expected, c, inputs);
}

// Repeats one element of each source often enough to reach the vector loops and the tail.
testing::AssertionResult folds_to(Bits expected, Case c, const Elements& elements) {
  constexpr std::size_t kCount = 321;
  Inputs inputs;
  for (const Bits element : elements) {
    inputs.emplace_back(kCount, element);
  }
  return all_sets_give(Elements(kCount, expected), c, inputs);
}

TEST(Kernels, ExistOnlyWhereTheOperationHasMeaning) {
  for (const InstructionSet set : supported_instruction_sets()) {
    for (const Case c : all_cases()) {
      EXPECT_EQ(find_kernel(c.dtype, c.op, set) != nullptr, has_meaning(c))
          << name_of(set) << " " << c.name();
    }
  }
}

TEST(Kernels, TheFastestSetIsTheDefault) {
  const auto sets = supported_instruction_sets();
  EXPECT_EQ(sets.front(), InstructionSet::plain);
  for (const Case c : all_cases()) {
    EXPECT_EQ(find_kernel(c.dtype, c.op), find_kernel(c.dtype, c.op, sets.back())) << c.name();
  }
}

// The other tests would pass on the plain kernels alone.
TEST(Kernels, TheProcessorsVectorsAreFound) {
  const auto sets = supported_instruction_sets();
#if defined(__aarch64__)
  EXPECT_EQ(sets.back(), InstructionSet::neon);
  EXPECT_EQ(find_kernel(DType::float32, ReduceOp::sum, InstructionSet::avx2), nullptr);
#else
  EXPECT_EQ(std::ranges::count(sets, InstructionSet::avx2) == 1, __builtin_cpu_supports("avx2") != 0);
  EXPECT_EQ(sets.back() == InstructionSet::avx512, __builtin_cpu_supports("avx512bw") != 0);
  EXPECT_EQ(find_kernel(DType::float32, ReduceOp::sum, InstructionSet::neon), nullptr);
#endif
}

TEST(Kernels, MatchTheReferenceForAnyNumberOfSources) {
  for (const Case c : meaningful_cases()) {
    for (std::size_t sources = 1; sources <= 10; ++sources) {
      ASSERT_TRUE(all_sets_match_reference(c, random_inputs(c.dtype, sources, 347)));
    }
  }
}

TEST(Kernels, MatchTheReferenceOnEveryTripleOfSpecialValues) {
  for (const Case c : meaningful_cases()) {
    const Elements values = special_values(c.dtype);
    const std::size_t n = values.size();
    Inputs inputs(3);
    for (std::size_t i = 0; i < n * n * n; ++i) {
      inputs[0].push_back(values[i % n]);
      inputs[1].push_back(values[i / n % n]);
      inputs[2].push_back(values[i / n / n]);
    }
    ASSERT_TRUE(all_sets_match_reference(c, inputs));
  }
}

TEST(Kernels, GiveThePlainBitsAtEveryCountAndAlignmentAndWriteNothingElse) {
  for (const Case c : meaningful_cases()) {
    // Two unrolled blocks of the widest vectors. Each call ends where the sources do, for ASan's sake.
    const std::size_t size = size_of(c.dtype);
    const std::size_t length = 512 / size + 1;
    const Inputs inputs = random_inputs(c.dtype, 3, length);
    const Buffers buffers(c.dtype, inputs);
    const Bytes whole = reduce(c, InstructionSet::plain, inputs);
    for (std::size_t count = 0; count <= length; ++count) {
      const std::size_t offset = (length - count) * size;
      const Bytes untouched(whole.size() + 64, std::byte{0xa5});
      Bytes expected = untouched;
      std::copy_n(whole.data() + offset, count * size, expected.data() + offset);
      for (const InstructionSet set : supported_instruction_sets()) {
        Bytes out = untouched;
        Bytes copy = untouched;
        find_kernel(c.dtype, c.op, set)(buffers.from(offset), &out[offset], &copy[offset], count);
        ASSERT_TRUE(out == expected && copy == expected) << name_of(set) << " " << c.name() << " " << count;
      }
    }
  }
}

TEST(Kernels, AnySourceMayBeAnOutput) {
  for (const Case c : meaningful_cases()) {
    const Inputs inputs = random_inputs(c.dtype, 3, 347);
    const Buffers original(c.dtype, inputs);
    const Bytes expected = reduce(c, InstructionSet::plain, inputs);
    for (const InstructionSet set : supported_instruction_sets()) {
      for (std::size_t pair = 0; pair < 9; ++pair) {
        Buffers buffers = original;
        Bytes& out = buffers.sources[pair / 3];
        Bytes& copy = buffers.sources[pair % 3];
        find_kernel(c.dtype, c.op, set)(buffers.from(0), out.data(), copy.data(), inputs[0].size());
        ASSERT_TRUE(out == expected && copy == expected) << name_of(set) << " " << c.name() << " " << pair;
      }
    }
  }
}

TEST(Kernels, ConvertEveryHalfAndRoundAroundEveryTie) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const auto format = reference::format_of(dtype);
    Elements every(1U << 16U);
    std::iota(every.begin(), every.end(), 0);
    Elements next;
    Elements nudge;  // too small for the half to hold, but not for float32
    for (const Bits bits : every) {
      next.push_back((bits + 1) % every.size());
      nudge.push_back(format.encode(std::ldexp(format.decode(bits), -20)));
    }
    Elements nudge_back = nudge;
    for (Bits& bits : nudge_back) {
      bits ^= format.sign();
    }
    EXPECT_TRUE(all_sets_match_reference({dtype, ReduceOp::sum}, {every}));
    EXPECT_TRUE(all_sets_match_reference({dtype, ReduceOp::avg}, {every, next}));
    const Elements zero(every.size());
    EXPECT_TRUE(all_sets_match_reference({dtype, ReduceOp::avg}, {every, next, zero, nudge}));
    EXPECT_TRUE(all_sets_match_reference({dtype, ReduceOp::avg}, {every, next, zero, nudge_back}));
  }
}

TEST(Kernels, SumFromFirstSourceToLast) {
  const auto f = reference::format_of(DType::float32);
  const Case sum{DType::float32, ReduceOp::sum};
  EXPECT_TRUE(folds_to(f.encode(1), sum, {f.encode(1e30), f.encode(-1e30), f.encode(1)}));
  EXPECT_TRUE(folds_to(f.encode(0), sum, {f.encode(1), f.encode(1e30), f.encode(-1e30)}));
}

TEST(Kernels, HalvesAccumulateInFloat32) {
  EXPECT_TRUE(folds_to(0x6801, {DType::float16, ReduceOp::sum}, {0x6800, 0x3c00, 0x3c00}));   // 2048 + 1 + 1
  EXPECT_TRUE(folds_to(0x4381, {DType::bfloat16, ReduceOp::sum}, {0x4380, 0x3f80, 0x3f80}));  // 256 + 1 + 1
  EXPECT_TRUE(folds_to(0x7bff, {DType::float16, ReduceOp::avg}, {0x7bff, 0x7bff}));           // the greatest
}

TEST(Kernels, Float16OverflowsHalfwayToTheNextPowerOfTwo) {
  EXPECT_TRUE(folds_to(0x7bff, {DType::float16, ReduceOp::sum}, {0x7bff, 0x4b80}));  // 65504 + 15
  EXPECT_TRUE(folds_to(0x7c00, {DType::float16, ReduceOp::sum}, {0x7bff, 0x4c00}));  // 65504 + 16
}

TEST(Kernels, IntegerAveragesWrapAndThenTruncate) {
  EXPECT_TRUE(folds_to(256 - 27, {DType::int8, ReduceOp::avg}, {100, 101}));  // -55 / 2
  EXPECT_TRUE(folds_to(0, {DType::int8, ReduceOp::avg}, Elements(255, 1)));   // -1 / 255
  EXPECT_TRUE(folds_to(0, {DType::uint8, ReduceOp::avg}, Elements(257, 1)));  // 1 / 257
}

}  // namespace
}  // namespace instep::collective
