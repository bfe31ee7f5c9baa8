// The faults that the benchmark models. Here only modelled time counts, so nothing depends on the machine.

#include <gtest/gtest.h>

#include "cluster/modelled_faults.hpp"

namespace instep::cluster {
namespace {

TEST(ManyHosts, EachFaultGetsItsVerdictOnTheLastHost) {
  const std::initializer_list<std::pair<ModelledFault, std::string>> cases = {
      {ModelledFault::mismatch, "ranks 0-319 are in different collectives (default group, call 1)"},
      {ModelledFault::killed, "rank 319 was killed by SIGKILL"},
      {ModelledFault::left, "ranks 160-319 left while ranks 0-159 still need them (default group, call 1)"},
      {ModelledFault::cycle, "ranks 0-319 wait for each other"}};
  for (const auto& [fault, summary] : cases) {
    const ModelledOutcome outcome = model_fault({40, 8}, fault, false);
    EXPECT_EQ(outcome.verdict.value().summary, summary);
    EXPECT_EQ(outcome.verdict->ranks.size(), 320);
    EXPECT_LT(outcome.time_to_verdict, 1s);
  }
}

}  // namespace
}  // namespace instep::cluster
