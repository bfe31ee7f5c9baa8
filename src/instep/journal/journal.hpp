// One process's journal: a ring of records in memory that the supervisor owns. Its size is fixed.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "instep/journal/activity.hpp"
#include "instep/journal/record.hpp"
#include "instep/os/bell.hpp"
#include "instep/os/shared_memory.hpp"

namespace instep::journal {

struct Layout {
  static constexpr std::uint32_t kVersion = 2;
  static constexpr std::uint64_t kRecords = 8192;

  // Written by the rank.
  alignas(os::kCacheLine) std::atomic<std::uint64_t> written;
  std::atomic<std::uint32_t> file_bytes;
  std::atomic<std::int32_t> held_thread;     // waits because too many of its calls are unmatched
  std::atomic<std::int32_t> crashed_thread;  // has had a fatal signal, and waits for its stack to be read
  std::atomic<std::uint64_t> reach;          // of its Jobs
  std::atomic<pid_t> awaited_worker;         // of an instep.DataLoader, whose batch is late
  std::atomic<std::int64_t> awaited_sample;  // the index that this worker is at, or negative
  alignas(os::kCacheLine) Meter meter;

  // Written by the supervisor.
  alignas(os::kCacheLine) std::atomic<std::uint64_t> read;
  pid_t supervisor;
  std::atomic<bool> calls_held;
  std::atomic<bool> crash_seen;
  std::atomic<bool> pause_asked;
  std::atomic<GroupId> ended_world;  // the default group of the last world that ended in a verdict
  os::Bell room;
  os::Bell verdict;

  alignas(os::kCacheLine) std::array<Record, kRecords> records;
  std::array<char, 65536> files;  // names, each ended by a zero
};

// The rank's side. Any thread may call it.
class Writer {
 public:
  // Writing to `doorbell`, an eventfd, makes the supervisor read now.
  Writer(const os::Descriptor& memory, os::Descriptor doorbell);

  // Waits while the journal is full, for as long as the supervisor lives.
  Serial append(const Record& record);
  // Returns 0 once the table is full.
  std::uint32_t file_id(const std::string& name);

  // Safe in a signal handler. Returns when the supervisor has read the stacks, or after a second.
  void announce_crash() noexcept;
  // Relaxed: it carries no other data.
  [[nodiscard]] GroupId ended_world() const { return layout_.ended_world.load(std::memory_order_relaxed); }
  // Relaxed, likewise.
  [[nodiscard]] bool pause_is_asked() const { return layout_.pause_asked.load(std::memory_order_relaxed); }
  // Returns the new value once `ended_world` is not `known`.
  GroupId await_verdict(GroupId known);
  // Relaxed: it carries no other data.
  void show_reach(std::uint64_t reach) { layout_.reach.store(reach, std::memory_order_relaxed); }
  // Relaxed: they are only shown to the user.
  void show_data_wait(DataWait wait) {
    layout_.awaited_sample.store(wait.sample, std::memory_order_relaxed);
    layout_.awaited_worker.store(wait.worker, std::memory_order_relaxed);
  }
  Meter& meter() { return layout_.meter; }
  // For a forked child.
  void drop_descriptors() { doorbell_.close(); }

 private:
  void ring_doorbell() const;
  template <typename Ready>
  void wait_until(Ready ready);

  os::Mapping memory_;
  Layout& layout_;
  os::Descriptor doorbell_;
  std::atomic<bool> orphaned_ = false;
  std::mutex mutex_;
  std::unordered_map<std::string, std::uint32_t> file_ids_;
};

// The supervisor's side. It trusts nothing in the memory, which a crashing rank may have overwritten.
class Reader {
 public:
  static os::Descriptor create() { return os::create_shared_memory("instep-journal", sizeof(Layout)); }
  explicit Reader(const os::Descriptor& memory) : memory_(memory), layout_(memory_.at<Layout>(0)) {
    layout_.supervisor = getpid();
  }

  // Calls `visit(serial, record)` for each new record, after adding new names to `files`.
  template <typename Visit>
  bool drain(std::vector<std::string>& files, Visit visit) {
    // Acquire: pairs with `append`.
    const std::uint64_t written = layout_.written.load(std::memory_order_acquire);
    if (written == read_ || written - read_ > Layout::kRecords) {
      return false;
    }
    read_files(files);
    for (; read_ != written; ++read_) {
      visit(Serial{read_}, copy_of(layout_.records[read_ % Layout::kRecords]));
    }
    // Release: the writer may now reuse the space.
    layout_.read.store(read_, std::memory_order_release);
    layout_.room.ring();
    return true;
  }

  // While held, the rank's next call waits. This bounds what the judge has to keep.
  void hold_calls(bool held);
  // These flags carry no data, so they are relaxed.
  [[nodiscard]] std::int32_t held_thread() const {
    return layout_.held_thread.load(std::memory_order_relaxed);
  }
  [[nodiscard]] std::int32_t crashed_thread() const {
    return layout_.crashed_thread.load(std::memory_order_relaxed);
  }
  [[nodiscard]] std::uint64_t reach() const { return layout_.reach.load(std::memory_order_relaxed); }
  [[nodiscard]] DataWait data_wait() const {
    return {layout_.awaited_worker.load(std::memory_order_relaxed),
            layout_.awaited_sample.load(std::memory_order_relaxed)};
  }
  [[nodiscard]] Activity activity() const { return layout_.meter.read(); }
  void ask_for_pause() { layout_.pause_asked.store(true, std::memory_order_relaxed); }
  void acknowledge_crash();
  void announce_verdict(GroupId world);

 private:
  static Record copy_of(const Record& shared);
  void read_files(std::vector<std::string>& files);

  os::Mapping memory_;
  Layout& layout_;
  std::uint64_t read_ = 0;
  std::size_t file_bytes_ = 0;
};

std::int32_t this_thread_id();

}  // namespace instep::journal
