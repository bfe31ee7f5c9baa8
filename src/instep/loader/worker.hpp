// A worker's side of the loader.
#pragma once

#include "instep/loader/layout.hpp"

namespace instep::loader {

class Worker {
 public:
  // It duplicates the descriptors.
  Worker(const Contract& contract, const InstepPythonLayout& interpreter);

  // Starts a thread that ends this process when the rank has ended, or soon after its dismissal.
  void end_with_rank() const;

  // malloc would give a batch's samples back to the kernel, and fault the pages in again for the next.
  static void keep_freed_memory();

  // Waits. Nothing means that the worker should end.
  std::optional<std::string> next_task();
  Block allocate(std::uint64_t size) { return batches_->allocate(size); }
  // The answer to the last task.
  void send(std::string_view bytes, std::span<const std::span<const std::byte>> parts);
  // The timeout runs from here.
  void note_progress() { desk().last_progress.store(os::Clock::now(), std::memory_order_relaxed); }

  [[nodiscard]] Desk& desk() const { return desk_.at<Desk>(0); }
  // Empties the last words. What is written to the result becomes them.
  int begin_last_words();

 private:
  std::shared_ptr<os::Mapping> board_;
  os::Descriptor desk_memory_;
  os::Mapping desk_;
  std::shared_ptr<Receiver> tasks_;
  std::shared_ptr<Sender> batches_;
  std::deque<Message> waiting_;
};

}  // namespace instep::loader
