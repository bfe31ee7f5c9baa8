// A rank's connections to its counterparts: the ranks that have its place on the other hosts.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace instep::rank {

class Wire {
 public:
  // Takes the handle of a process group of Gloo's, in which a rank's number is that of its host.
  using Maker = std::unique_ptr<Wire> (*)(std::uintptr_t handle);

  // The guard does this.
  static void install(Maker maker);
  static std::unique_ptr<Wire> over(std::uintptr_t handle);

  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  // For one thread at a time. It does not wait, and drops what is for a connection that has ended.
  virtual void send(std::string_view message, std::span<const int> hosts) = 0;
  // For one thread for each host. Nothing once the connection has ended.
  virtual std::optional<std::string> receive(int host) = 0;
  // Ends all connections. With `flush`, it first gives what was sent a moment to arrive.
  virtual void close(bool flush) = 0;
};

}  // namespace instep::rank
