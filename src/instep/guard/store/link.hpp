// Carries a supervisor's letters to and from their mailboxes, which are queues in the job's TCPStore.
#pragma once

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <mutex>
#include <span>
#include <thread>

#include "instep/cluster/link_frames.hpp"

namespace instep::store {

// The supervisor is at standard input. It learns of any failure by this process's end.
class Link {
 public:
  Link(std::string host, std::string port) : host_(std::move(host)), port_(std::move(port)) {}

  [[noreturn]] void run(std::span<char*> mailboxes) {
    // c10d's own retries back off, and would make a host up to a minute late.
    while (!is_listening()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    for (const char* mailbox : mailboxes) {
      std::thread([this, mailbox] { or_exit([&] { deliver(std::stoull(mailbox)); }); }).detach();
    }
    or_exit([&] { post(); });
  }

 private:
  using Frame = cluster::LinkFrame;
  using Bytes = std::vector<std::uint8_t>;

  template <typename Work>
  [[noreturn]] static void or_exit(Work work) {
    try {
      work();
    } catch (const std::exception&) {
      _exit(1);
    }
    _exit(0);
  }

  static std::string key_of(cluster::HostId mailbox) { return "instep/mailbox/" + std::to_string(mailbox); }

  static Bytes bytes_of(std::uint64_t generation) {
    const std::string text = generation == 0 ? "" : std::to_string(generation);
    return {text.begin(), text.end()};
  }

  static bool read_all(void* into, std::size_t size) {
    return size == 0 || recv(STDIN_FILENO, into, size, MSG_WAITALL) == static_cast<ssize_t>(size);
  }

  static void write_all(const void* from, std::size_t size) {
    for (auto rest = std::span(static_cast<const char*>(from), size); !rest.empty();) {
      const ssize_t sent = send(STDIN_FILENO, rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno != EINTR) {
        _exit(1);
      }
      rest = rest.subspan(std::max<ssize_t>(sent, 0));
    }
  }

  [[nodiscard]] bool is_listening() const {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(host_.c_str(), port_.c_str(), &hints, &found) != 0) {
      return false;  // a scheduler may publish the name late
    }
    bool listening = false;
    for (const addrinfo* it = found; it != nullptr && !listening; it = it->ai_next) {
      const int probe = socket(it->ai_family, it->ai_socktype, it->ai_protocol);
      const timeval limit{.tv_sec = 2};
      setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
      listening = connect(probe, it->ai_addr, it->ai_addrlen) == 0;
      close(probe);
    }
    freeaddrinfo(found);
    return listening;
  }

  [[nodiscard]] c10::intrusive_ptr<c10d::TCPStore> connect_to_store() const {
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(std::stoi(port_));
    options.waitWorkers = false;
    options.timeout = std::chrono::seconds(30);
    auto store = c10::make_intrusive<c10d::TCPStore>(host_, options);
    store->setTimeout(std::chrono::hours(1));
    return store;
  }

  void deliver(cluster::HostId mailbox) {
    const auto store = connect_to_store();
    while (true) {
      Bytes letter;
      try {
        letter = store->queuePop(key_of(mailbox), true);
      } catch (const c10::DistStoreError&) {
        store->check({key_of(mailbox)});  // the wait has timed out, unless this fails too
        continue;
      }
      letter.resize(std::min(letter.size(), cluster::kMaxLetterBytes + 1));
      const Frame frame{Frame::Kind::letter, static_cast<std::uint32_t>(letter.size()), mailbox};
      const std::lock_guard lock(writing_);
      write_all(&frame, sizeof(frame));
      write_all(letter.data(), letter.size());
    }
  }

  void post() {
    const auto store = connect_to_store();
    Bytes letter;
    for (Frame frame; read_all(&frame, sizeof(frame));) {
      letter.resize(frame.size);
      if (!read_all(letter.data(), letter.size())) {
        break;
      }
      if (frame.kind == Frame::Kind::letter) {
        store->queuePush(key_of(frame.number), letter);
      } else if (store->compareSet("instep/generation", bytes_of(frame.number - 1), bytes_of(frame.number)) !=
                 bytes_of(frame.number)) {
        break;
      }
    }
    store->check({"instep/generation"});  // once this is answered, the store has all that was sent
  }

  std::string host_;
  std::string port_;
  std::mutex writing_;
};

}  // namespace instep::store
