// The process that reaches the store for the supervisor, which neither loads torch nor waits for a network.
#pragma once

#include <poll.h>

#include "instep/cluster/envelope.hpp"
#include "instep/os/process.hpp"

namespace instep::supervisor {

class Link {
 public:
  struct Letter {
    cluster::HostId mailbox = 0;
    std::string bytes;
  };

  // It waits for the store to come up, and then empties these mailboxes.
  Link(os::Program program, const std::vector<cluster::HostId>& mailboxes);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  void send(const std::vector<cluster::Dispatch>& dispatches);
  // What has come, up to a limit that keeps a flood from holding up the event loop.
  std::vector<Letter> receive();
  // The process ends once the store has all that was sent.
  void close();

  [[nodiscard]] pollfd interest() const;
  [[nodiscard]] pid_t pid() const { return pid_; }
  // The store has gone, or the link was closed and has ended.
  [[nodiscard]] bool is_broken() const { return !socket_; }

 private:
  void write();

  os::Descriptor socket_;
  pid_t pid_ = 0;
  os::Descriptor handle_;
  std::string unsent_;
  std::string unread_;
  bool closing_ = false;
};

}  // namespace instep::supervisor
