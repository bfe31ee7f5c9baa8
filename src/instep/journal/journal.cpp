#include "instep/journal/journal.hpp"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <stdexcept>

namespace instep::journal {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;  // for flags, and for a word that its reader wrote

thread_local std::int32_t cached_thread_id = 0;

}  // namespace

std::int32_t this_thread_id() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { cached_thread_id = 0; });
  if (cached_thread_id == 0) {
    cached_thread_id = static_cast<std::int32_t>(syscall(SYS_gettid));
  }
  return cached_thread_id;
}

Writer::Writer(const os::Descriptor& memory, os::Descriptor doorbell)
    : memory_(memory), layout_(memory_.at<Layout>(0)), doorbell_(std::move(doorbell)) {
  if (memory_.size() != sizeof(Layout)) {
    throw std::runtime_error("the journal was made by another version of instep");
  }
  layout_.meter.claim(getpid());
}

void Writer::ring_doorbell() const { eventfd_write(doorbell_.get(), 1); }

template <typename Ready>
void Writer::wait_until(Ready ready) {
  while (!ready() && !orphaned_.load(kRelaxed)) {
    const os::Bell::Ticket ticket = layout_.room.arm();
    if (!ready()) {
      ring_doorbell();
      layout_.room.sleep(ticket, os::after(std::chrono::seconds(1)));
      orphaned_.store(kill(layout_.supervisor, 0) != 0 && errno == ESRCH, kRelaxed);
    }
  }
}

Serial Writer::append(const Record& record) {
  if (record.kind == Record::Kind::call && layout_.calls_held.load(kRelaxed)) {
    layout_.held_thread.store(record.thread, kRelaxed);
    wait_until([&] { return !layout_.calls_held.load(kRelaxed); });
    layout_.held_thread.store(0, kRelaxed);
  }
  const std::lock_guard lock(mutex_);
  const std::uint64_t position = layout_.written.load(kRelaxed);
  // Acquire: the supervisor has finished with the space that it freed.
  const auto unread = [&] { return position - layout_.read.load(std::memory_order_acquire); };
  wait_until([&] { return unread() < Layout::kRecords; });
  layout_.records[position % Layout::kRecords] = record;
  // Release: publishes the record, and the file name that it refers to.
  layout_.written.store(position + 1, std::memory_order_release);
  if (unread() == Layout::kRecords / 2) {
    ring_doorbell();
  }
  return Serial{position};
}

std::uint32_t Writer::file_id(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (const auto known = file_ids_.find(name); known != file_ids_.end()) {
    return known->second;
  }
  const std::uint32_t used = layout_.file_bytes.load(kRelaxed);
  if (name.size() >= layout_.files.size() - used || name.find('\0') != std::string::npos) {
    return 0;
  }
  name.copy(&layout_.files[used], name.size());
  // Release: publishes the name.
  layout_.file_bytes.store(used + name.size() + 1, std::memory_order_release);
  const auto id = static_cast<std::uint32_t>(file_ids_.size() + 1);
  file_ids_.emplace(name, id);
  return id;
}

void Writer::announce_crash() noexcept {
  layout_.crashed_thread.store(static_cast<std::int32_t>(syscall(SYS_gettid)), kRelaxed);
  ring_doorbell();
  const os::Time deadline = os::after(std::chrono::seconds(1));
  while (os::Clock::now() < deadline) {
    const os::Bell::Ticket ticket = layout_.room.arm();
    if (layout_.crash_seen.load(kRelaxed)) {
      return;
    }
    layout_.room.sleep(ticket, deadline);
  }
}

GroupId Writer::await_verdict(GroupId known) {
  for (os::Bell::Ticket ticket = layout_.verdict.arm(); ended_world() == known;
       ticket = layout_.verdict.arm()) {
    layout_.verdict.sleep(ticket, os::kNever);
  }
  return ended_world();
}

void Reader::announce_verdict(GroupId world) {
  layout_.ended_world.store(world, kRelaxed);
  layout_.verdict.ring();
}

// Any byte is a value of every field but this one.
Record Reader::copy_of(const Record& shared) {
  Record record = shared;
  record.call.uneven = *reinterpret_cast<const unsigned char*>(&record.call.uneven) != 0;
  return record;
}

void Reader::read_files(std::vector<std::string>& files) {
  // Acquire: pairs with `file_id`.
  const std::size_t used =
      std::min<std::size_t>(layout_.file_bytes.load(std::memory_order_acquire), layout_.files.size());
  while (file_bytes_ < used) {
    char* begin = &layout_.files[file_bytes_];
    files.emplace_back(begin, std::find(begin, layout_.files.data() + used, '\0'));
    file_bytes_ += files.back().size() + 1;
  }
}

void Reader::hold_calls(bool held) {
  if (layout_.calls_held.load(kRelaxed) != held) {
    layout_.calls_held.store(held, kRelaxed);
    layout_.room.ring();
  }
}

void Reader::acknowledge_crash() {
  layout_.crash_seen.store(true, kRelaxed);
  layout_.room.ring();
}

}  // namespace instep::journal
