// Simulates faults in a job of HOSTS hosts of 8 ranks, with the real coordinator, and prints JSON lines.

#include <iostream>

#include "cluster/modelled_faults.hpp"

int main(int argc, char** argv) {
  using namespace instep::cluster;
  using Seconds = std::chrono::duration<double>;
  if (argc != 2) {
    std::cerr << "usage: many_hosts HOSTS\n";
    return 2;
  }
  const std::initializer_list<std::pair<ModelledFault, const char*>> faults = {
      {ModelledFault::mismatch, "mismatch"},
      {ModelledFault::killed, "killed"},
      {ModelledFault::left, "left"},
      {ModelledFault::cycle, "cycle"}};
  for (const auto& [fault, name] : faults) {
    const ModelledOutcome outcome = model_fault({std::stoi(argv[1]), 8}, fault, true);
    if (!outcome.verdict) {
      std::cerr << "no verdict for " << name << '\n';
      return 1;
    }
    std::cout << R"({"fault": ")" << name << R"(", "verdict": )" << Seconds(outcome.time_to_verdict).count()
              << R"(, "work": )" << Seconds(outcome.work).count() << R"(, "work_at_rest": )"
              << Seconds(outcome.work_at_rest).count() << "}\n";
  }
}
