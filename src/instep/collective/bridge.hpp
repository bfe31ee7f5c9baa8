// How the hosts of a group reach each other. The guard builds this on Gloo.
#pragma once

#include <functional>
#include <string>

#include "instep/collective/algorithm.hpp"

namespace instep::collective {

// Joins one rank on each host: those that have the same place there. They must make the same calls in the
// same order. No call waits for another host.
class Bridge {
 public:
  // Called once, on any thread, when the buffers are no longer in use. `error` is empty after a success.
  using Done = std::function<void(std::string error)>;

  explicit Bridge(int host_count) : hosts(host_count) {}
  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;
  virtual ~Bridge() = default;

  // `all` gets every host's `own`, in the hosts' order.
  virtual void gather(Input own, Output all, Done done) = 0;
  [[nodiscard]] virtual bool can_reduce(journal::DType dtype) const = 0;
  // In place. Every host gets the same bits.
  virtual void reduce(Output data, journal::DType dtype, journal::ReduceOp op, Done done) = 0;

  // Fails every call, here and on the other hosts, now and later.
  virtual void interrupt() = 0;
  // Gives back the connections and threads. Later calls fail.
  virtual void close() = 0;

  const int hosts;
};

}  // namespace instep::collective
