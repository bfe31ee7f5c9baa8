// What a supervisor is asked to start, and how to treat it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "instep/cluster/settings.hpp"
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

  void set(const std::string& variable, const std::string& value) {
    std::erase_if(environment, [&](const std::string& entry) { return entry.starts_with(variable + "="); });
    environment.push_back(variable + "=" + value);
  }
};

// For a job on several hosts.
struct Hosts {
  cluster::Settings settings;
  os::Program link;
  int store_port = 0;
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
  std::optional<Hosts> hosts;

  // Then a stalled step need not be waited for as long as any other call.
  [[nodiscard]] bool may_restart_steps() const {
    return max_restarts.value_or(watch ? 0 : 1) > 0 && !observe;
  }
};

}  // namespace instep::supervisor
