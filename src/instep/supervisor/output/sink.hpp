// A bounded queue with a thread that writes it out, so that a stuck console or disk blocks nobody else.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "instep/os/clock.hpp"
#include "instep/os/descriptor.hpp"
#include "instep/supervisor/output/doorbell.hpp"

namespace instep::supervisor::output {

class Sink {
 public:
  // `name` is for the notice. The doorbell rings when a full queue has room again, and on the first error.
  Sink(std::string name, os::Descriptor console, std::shared_ptr<const Doorbell> doorbell);
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  ~Sink();

  // Queues text for a file, or with no path for the console. The caller keeps the bound, by reading no
  // more while the sink `holds_back` and by pushing only what it `admits`.
  void push(std::string_view text, const std::string& path = {});

  // True while the queue is full but moving.
  [[nodiscard]] bool holds_back() const;

  // False while the queue is full and stuck. The bytes then count as dropped.
  bool admits(std::size_t bytes);

  // Looks for progress, and returns when to look again.
  os::Time observe(os::Time now);

  // Waits until the queue is empty or stuck.
  void settle();

  // Says why text was dropped, once in the sink's life.
  std::optional<std::string> take_notice();

  [[nodiscard]] std::uint64_t dropped_bytes() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;  // A thread that is stuck in a write outlives the sink.
  std::thread writer_;
};

}  // namespace instep::supervisor::output
