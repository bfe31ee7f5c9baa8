// Random programs against the judge, on one host or several. INSTEP_TEST_SEED=N replays one.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "judge/simulator.hpp"

namespace instep::judge {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__OPTIMIZE__)
inline constexpr std::uint64_t kSlowdown = 10;
#else
inline constexpr std::uint64_t kSlowdown = 1;
#endif

struct Setting {
  Simulator::Result (*run)(const Program& program, std::uint64_t seed);
  std::uint64_t programs;
};

class Simulation : public testing::TestWithParam<Setting> {};

inline constexpr std::uint64_t kFaults = 7;

inline std::string printed(const Simulator::Result& result) {
  const SourceLookup source = [](const std::string& file, int) { return std::pair(file, std::string()); };
  return result.verdict ? format(*result.verdict, source, "") : "no verdict";
}

// The faults share the seeds between them, so each program runs once as it is and once with a fault.
template <typename Check>
void simulate(Fault fault, Check check) {
  const char* replay = std::getenv("INSTEP_TEST_SEED");
  const std::uint64_t stride = fault == Fault::none ? 1 : kFaults;
  std::uint64_t seed = replay != nullptr ? std::stoull(replay) : static_cast<std::uint64_t>(fault) % stride;
  for (const std::uint64_t end = replay != nullptr ? seed + 1 : Simulation::GetParam().programs / kSlowdown;
       seed < end; seed += stride) {
    const Generator generator(seed, fault);
    const Simulator::Result result = Simulation::GetParam().run(generator.program(), seed);
    SCOPED_TRACE("INSTEP_TEST_SEED=" + std::to_string(seed) + ", with rank " +
                 std::to_string(generator.program().culprit) + " at fault\n" + printed(result));
    ASSERT_EQ(result.verdict.has_value(), fault != Fault::none);
    check(generator.program(), result);
    if (testing::Test::HasFailure()) {
      return;
    }
  }
}

inline bool names_culprit(const Program& program, const Simulator::Result& result) {
  return result.verdict->culprits == std::vector{program.culprit};
}

inline void expect_no_wrong_culprit(const Program& program, const Simulator::Result& result) {
  EXPECT_TRUE(result.verdict->culprits.empty() || names_culprit(program, result));
}

inline void expect_proof(const Simulator::Result& result) {
  EXPECT_TRUE(result.partly_unseen || result.took < Simulator::kTimeout);
}

inline void expect_named(Fault fault, Kind kind) {
  simulate(fault, [&](const Program& program, const Simulator::Result& result) {
    EXPECT_EQ(result.verdict->kind, kind);
    EXPECT_TRUE(names_culprit(program, result));
    EXPECT_LT(result.took, Simulator::kTimeout);
  });
}

TEST_P(Simulation, CorrectProgramsGetNoVerdictAndNoNotice) {
  simulate(Fault::none, [](const Program&, const Simulator::Result& result) {
    EXPECT_TRUE(result.finished);
    EXPECT_FALSE(result.noticed);
  });
}

TEST_P(Simulation, AnotherCallIsAMismatch) {
  simulate(Fault::other_call, [](const Program& program, const Simulator::Result& result) {
    EXPECT_EQ(result.verdict->kind, Kind::mismatch);
    EXPECT_LT(result.took, Simulator::kTimeout);
    expect_no_wrong_culprit(program, result);
  });
}

TEST_P(Simulation, ASkippedCallIsAMismatchOrLeavesItsPeersBehind) {
  simulate(Fault::skipped_call, [](const Program& program, const Simulator::Result& result) {
    const Kind kind = result.verdict->kind;
    EXPECT_TRUE(kind == Kind::mismatch || kind == Kind::left ||
                (kind == Kind::stalled && result.partly_unseen));
    expect_no_wrong_culprit(program, result);
    expect_proof(result);
  });
}

TEST_P(Simulation, ACycleIsAMismatch) {
  simulate(Fault::cycle, [](const Program& program, const Simulator::Result& result) {
    EXPECT_EQ(result.verdict->kind, Kind::mismatch);
    expect_no_wrong_culprit(program, result);
    expect_proof(result);
  });
}

TEST_P(Simulation, ARankThatExitsEarlyIsNamed) {
  simulate(Fault::exits, [](const Program& program, const Simulator::Result& result) {
    const Kind kind = result.verdict->kind;
    // Nothing shows whose message a recv from any rank lacks, or that one was lost with its sender.
    if (program.any_source && result.verdict->culprits.empty()) {
      EXPECT_TRUE(kind == Kind::left || kind == Kind::mismatch || kind == Kind::stalled);
    } else {
      expect_proof(result);
      EXPECT_TRUE(kind == Kind::left || (kind == Kind::stalled && program.device));
      EXPECT_TRUE(names_culprit(program, result));
    }
  });
}

TEST_P(Simulation, ARankThatRaisesIsNamed) { expect_named(Fault::raises, Kind::exception); }

TEST_P(Simulation, ARankThatIsKilledIsNamed) { expect_named(Fault::killed, Kind::killed); }

TEST_P(Simulation, ARankThatStallsIsNamedAfterANoticeAndTheTimeout) {
  simulate(Fault::stalls, [](const Program& program, const Simulator::Result& result) {
    EXPECT_EQ(result.verdict->kind, Kind::stalled);
    EXPECT_TRUE(names_culprit(program, result));
    EXPECT_TRUE(result.noticed);
    EXPECT_GE(result.took, Simulator::kTimeout);
  });
}

TEST_P(Simulation, ASeedReplaysExactly) {
  const auto run = [](std::uint64_t seed) {
    const Generator generator(seed, Fault::skipped_call);
    const Simulator::Result result = Simulation::GetParam().run(generator.program(), seed);
    return printed(result) + std::to_string(result.took.count());
  };
  EXPECT_EQ(run(5), run(5));
  EXPECT_NE(run(5), run(6));
}

}  // namespace instep::judge
