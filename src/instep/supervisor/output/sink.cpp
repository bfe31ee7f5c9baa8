#include "instep/supervisor/output/sink.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "instep/supervisor/output/outlet.hpp"
#include "instep/supervisor/output/thread.hpp"

namespace instep::supervisor::output {
namespace {

constexpr std::size_t kCapacity = std::size_t{256} << 10;
constexpr std::size_t kPieceSize = std::size_t{64} << 10;
constexpr std::chrono::seconds kPatience{5};
constexpr std::chrono::milliseconds kLookEvery{250};

bool is_pipe(int descriptor) {
  struct stat status {};
  return ::fstat(descriptor, &status) == 0 && S_ISFIFO(status.st_mode);
}

struct Piece {
  std::string path;
  std::string text;
};

}  // namespace

struct Sink::Shared {
  using Lock = std::unique_lock<std::mutex>;

  Shared(std::string sink_name, os::Descriptor descriptor, std::shared_ptr<const Doorbell> bell)
      : name(std::move(sink_name)), console(std::move(descriptor)), doorbell(std::move(bell)) {}

  const std::string name;
  const os::Descriptor console;
  const bool to_pipe = is_pipe(console.get());
  const std::shared_ptr<const Doorbell> doorbell;

  std::mutex mutex;
  std::condition_variable work;
  std::condition_variable rest;
  std::deque<Piece> pieces;
  std::size_t queued = 0;  // includes what is left of the piece being written
  std::uint64_t dropped = 0;
  std::optional<std::string> notice;
  bool noticed = false;
  bool given_up = false;
  bool stopping = false;
  bool stopped = false;

  os::Duration still{};  // time seen to pass with no progress
  os::Time last_look;
  std::size_t last_unread = 0;

  // Closing a file on a network disk can block too.
  [[nodiscard]] bool busy() const { return stopping ? !stopped : queued > 0; }
  [[nodiscard]] bool stuck() const { return still >= kPatience; }

  void note_progress(os::Time now) {
    still = {};
    last_look = now;
    given_up = false;
  }

  void look(os::Time now) {
    // A write to a pipe returns only once a whole page is free, which may take a slow reader long.
    const std::size_t unread = to_pipe ? unread_bytes(console.get()) : 0;
    if (std::exchange(last_unread, unread) != unread) {
      note_progress(now);
    }
    // A long gap means that this process was stopped, which is not the sink's fault.
    still += std::clamp<os::Duration>(now - last_look, {}, 2 * kLookEvery);
    last_look = std::max(last_look, now);
  }

  void wait_while_moving(Lock& lock) {
    while (busy() && !stuck()) {
      rest.wait_for(lock, kLookEvery);
      look(os::Clock::now());
    }
  }

  void complain(const std::string& what) {
    if (!std::exchange(noticed, true)) {
      notice = "instep: " + what + ", so output meant for it is dropped";
      doorbell->ring();
    }
  }

  void complain_of_standstill() {
    complain(name + " took no output for " + std::to_string(kPatience.count()) + " s");
  }

  void write(const Piece& piece, LogFiles& files, Lock& lock) {
    for (std::string_view left = piece.text; !left.empty() && !stopping;) {
      lock.unlock();
      auto [bytes, error] =
          piece.path.empty() ? write_some(console.get(), left) : files.append_some(piece.path, left);
      lock.lock();
      if (error) {  // The next piece is tried anew, since a full disk may get room.
        bytes = left.size();
        dropped += bytes;
        complain("cannot write to " + (piece.path.empty() ? name : piece.path) + " (" + error.message() +
                 ")");
      }
      if (queued >= kCapacity && queued - bytes < kCapacity) {
        doorbell->ring();
      }
      queued -= bytes;
      left.remove_prefix(bytes);
      note_progress(os::Clock::now());
    }
  }

  void write_until_stopped() {
    LogFiles files;
    Lock lock(mutex);
    while (true) {
      work.wait(lock, [this] { return stopping || !pieces.empty(); });
      if (stopping) {
        lock.unlock();  // before the files close
        return;
      }
      const Piece piece = std::move(pieces.front());
      pieces.pop_front();
      write(piece, files, lock);
      if (queued == 0) {
        rest.notify_all();
      }
    }
  }
};

Sink::Sink(std::string name, os::Descriptor console, std::shared_ptr<const Doorbell> doorbell)
    : shared_(std::make_shared<Shared>(std::move(name), std::move(console), std::move(doorbell))),
      writer_(start_thread([shared = shared_] {
        shared->write_until_stopped();
        const std::lock_guard lock(shared->mutex);
        shared->stopped = true;
        shared->rest.notify_all();
      })) {}

Sink::~Sink() {
  std::unique_lock lock(shared_->mutex);
  if (!shared_->busy()) {
    shared_->note_progress(os::Clock::now());
  }
  shared_->stopping = true;
  shared_->work.notify_one();
  shared_->wait_while_moving(lock);
  const bool stopped = shared_->stopped;
  lock.unlock();
  if (stopped) {
    writer_.join();
  } else {
    writer_.detach();
  }
}

void Sink::push(std::string_view text, const std::string& path) {
  if (text.empty()) {
    return;
  }
  const std::lock_guard lock(shared_->mutex);
  if (!shared_->busy()) {
    shared_->note_progress(os::Clock::now());
  }
  auto& pieces = shared_->pieces;
  if (pieces.empty() || pieces.back().path != path || pieces.back().text.size() >= kPieceSize) {
    pieces.push_back({.path = path});
  }
  pieces.back().text += text;
  shared_->queued += text.size();
  shared_->work.notify_one();
}

bool Sink::holds_back() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->queued >= kCapacity && !shared_->stuck();
}

bool Sink::admits(std::size_t bytes) {
  const std::lock_guard lock(shared_->mutex);
  if (shared_->queued < kCapacity || !shared_->stuck()) {
    return true;
  }
  shared_->dropped += bytes;
  shared_->complain_of_standstill();
  return false;
}

os::Time Sink::observe(os::Time now) {
  const std::lock_guard lock(shared_->mutex);
  if (!shared_->busy()) {
    return os::kNever;
  }
  shared_->look(now);
  return now + kLookEvery;
}

void Sink::settle() {
  std::unique_lock lock(shared_->mutex);
  shared_->wait_while_moving(lock);
  if (shared_->busy()) {
    shared_->given_up = true;
    shared_->complain_of_standstill();
  }
}

std::optional<std::string> Sink::take_notice() {
  const std::lock_guard lock(shared_->mutex);
  return std::exchange(shared_->notice, std::nullopt);
}

std::uint64_t Sink::dropped_bytes() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->dropped + (shared_->given_up ? shared_->queued : 0);
}

}  // namespace instep::supervisor::output
