// Moves bytes between the ranks of a group. Like NCCL, it knows nothing of dtypes and does not miss a dead
// peer.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <random>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace nccl_like {

struct Transfer {
  enum class Way { send, receive };

  Way way;
  int peer;
  void* data;
  std::uint64_t bytes;
  std::uint64_t announced = bytes;  // travels ahead of the data
  std::uint64_t moved = 0;          // of both
  bool stuck = false;
};

class Wire {
 public:
  Wire(int rank, int size) : rank_(rank), sockets_(size, -1) {}
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire() { std::ranges::for_each(sockets_, close); }

  // Waits for all ranks, under the store's timeout.
  void connect_all(c10d::Store& store) {
    const int rank = rank_;
    const int size = static_cast<int>(sockets_.size());
    const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const std::string name = c10::str("nccl_like-", getpid(), "-", std::random_device()());
    TORCH_CHECK(at_address(bind, listener, name) && listen(listener, size) == 0, "nccl_like cannot listen");
    store.set(std::to_string(rank), name);
    for (int peer = 0; peer < size; ++peer) {
      const std::string theirs = store.get_to_str(std::to_string(peer));
      if (peer < rank) {
        sockets_[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        TORCH_CHECK(
            at_address(connect, sockets_[peer], theirs) && write(sockets_[peer], &rank, sizeof rank) > 0,
            "nccl_like: remote process exited");
      }
    }
    for (int joined = rank + 1; joined < size;) {
      const int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (int peer = 0; accepted >= 0 && recv(accepted, &peer, sizeof peer, MSG_WAITALL) == sizeof peer) {
        sockets_.at(peer) = accepted;
        ++joined;
      }
    }
    close(listener);
  }

  // Returns when all are done, or `aborted`. Those that go one way with one peer keep their order.
  void run(std::vector<Transfer>& transfers, const std::atomic<bool>& aborted) {
    while (!aborted) {
      std::map<std::pair<int, Transfer::Way>, bool> busy;
      std::vector<pollfd> waits;
      for (Transfer& transfer : transfers) {
        if (!busy.contains({transfer.peer, transfer.way}) && !advance(transfer)) {
          busy[{transfer.peer, transfer.way}] = true;
          const short event = transfer.way == Transfer::Way::send ? POLLOUT : POLLIN;
          waits.push_back({transfer.stuck ? -1 : sockets_[transfer.peer], event, 0});
        }
      }
      if (waits.empty()) {
        return;
      }
      poll(waits.data(), waits.size(), 20);
    }
  }

  // Whether a transfer has met a peer that is gone.
  [[nodiscard]] bool lost_peer() const { return lost_peer_; }

 private:
  static bool at_address(int (*act)(int, const sockaddr*, socklen_t), int socket, const std::string& name) {
    sockaddr_un address{.sun_family = AF_UNIX};
    name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
    return act(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  }

  bool advance(Transfer& transfer) {
    constexpr std::size_t kHeader = sizeof transfer.announced;
    while (!transfer.stuck && transfer.moved < kHeader + transfer.bytes) {
      const bool header = transfer.moved < kHeader;
      char* place = header ? reinterpret_cast<char*>(&transfer.announced) + transfer.moved
                           : static_cast<char*>(transfer.data) + (transfer.moved - kHeader);
      const std::size_t left = (header ? kHeader : kHeader + transfer.bytes) - transfer.moved;
      const int socket = sockets_[transfer.peer];
      const ssize_t count = transfer.way == Transfer::Way::send
                                ? send(socket, place, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                : recv(socket, place, left, MSG_DONTWAIT);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
        return false;
      }
      if (count <= 0) {
        transfer.stuck = lost_peer_ = true;
      } else {
        transfer.moved += count;
        transfer.stuck = transfer.moved == kHeader && transfer.announced != transfer.bytes;
      }
    }
    return !transfer.stuck;
  }

  int rank_;
  std::vector<int> sockets_;
  std::atomic<bool> lost_peer_ = false;
};

}  // namespace nccl_like
