// What a supervisor is asked to start, and how to treat it.
#pragma once

#include <optional>
#include <vector>

#include "instep/judge/judge.hpp"
#include "instep/os/process.hpp"
#include "instep/supervisor/output/relay.hpp"

namespace instep::supervisor {

struct Command {
  std::vector<std::string> argv;
  std::vector<std::string> environment;
  OutputRoute out;
  OutputRoute err;
};

struct Settings {
  // Under `watch` there is one command, which starts its own ranks. Under `run` each command is a rank.
  bool watch = false;
  std::vector<Command> commands;
  std::optional<os::Program> store;

  bool shared_memory = true;
  bool observe = false;
  judge::Policy policy;

  std::vector<int> signals;  // passed on
  os::Duration shutdown_timeout{};
};

}  // namespace instep::supervisor
