// What a supervisor is asked to start, and how to treat it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "instep/judge/judge.hpp"
#include "instep/os/process.hpp"
#include "instep/supervisor/output/relay.hpp"

namespace instep::supervisor {

class WarmParent;

// In a command's variables and in the paths of its logs, a zero byte stands for the attempt's number.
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

  os::Duration shutdown_timeout{};
  std::optional<int> max_restarts;
  std::shared_ptr<WarmParent> warm_parent;  // null where ranks always start cold
};

}  // namespace instep::supervisor
