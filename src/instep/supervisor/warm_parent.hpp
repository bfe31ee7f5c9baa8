// The link to a process that has done the ranks' imports, and forks children for the supervisor.
#pragma once

#include <optional>
#include <string>

#include "instep/os/process.hpp"

namespace instep::supervisor {

class WarmParent {
 public:
  enum class Readiness { unknown, ready, unusable };

  explicit WarmParent(os::Program program) : program_(std::move(program)) {}

  // Only the first call starts it. It lives no longer than the calling thread.
  void start();
  [[nodiscard]] bool started() const { return started_; }
  [[nodiscard]] bool ended() const { return started_ && !link_; }
  [[nodiscard]] pid_t pid() const { return pid_; }
  void note_ending();

  // Asks it to finish its imports. `descriptor` becomes readable when `readiness` has the answer.
  void ask();
  [[nodiscard]] int descriptor() const { return link_.get(); }
  Readiness readiness();

  // The new process is a child of ours. Nothing if the warm parent has failed, and is now unusable.
  std::optional<pid_t> fork(const os::Program& program);

  void dismiss(std::string reason = {});
  // Why it became unusable, once. Empty where that is no news, as for a script without torch.
  std::string take_reason() { return std::exchange(reason_, {}); }

 private:
  os::Program program_;
  bool started_ = false;
  pid_t pid_ = 0;
  os::Descriptor link_;
  std::string reason_;
};

}  // namespace instep::supervisor
