#include "judge/simulated_faults.hpp"

namespace instep::judge {
namespace {

Simulator::Result run_on_one_host(const Program& program, std::uint64_t seed) {
  return Simulator(program, seed).run();
}

INSTANTIATE_TEST_SUITE_P(OneHost, Simulation, testing::Values(Setting{run_on_one_host, 10000}));

}  // namespace
}  // namespace instep::judge
