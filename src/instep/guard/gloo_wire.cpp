// The guard's side of rank::Wire: messages of any length, as Gloo's sends and receives.

#include <cstring>
#include <deque>

#include "instep/guard/gloo_route.hpp"
#include "instep/rank/wire.hpp"

namespace instep::guard {
namespace {

class GlooWire final : public rank::Wire {
 public:
  explicit GlooWire(std::uintptr_t handle)
      : gloo_(group_of(handle)->getBackend(c10::kCPU)), peers_(gloo_->getSize()) {}

  void send(std::string_view message, std::span<const int> hosts) override {
    const PlainTensors plain;
    const std::string_view start = message.substr(0, kStartBytes);
    const at::Tensor rest =
        start.size() < message.size() ? joined(message.substr(start.size()), {}) : at::Tensor();
    for (const int host : hosts) {
      Peer& peer = peers_[host];
      // Gloo tells of a finished send only in `wait`, which returns at once for one that the peer has had.
      for (; !peer.sends.empty() && peer.sends.front().first < peer.had; peer.sends.pop_front()) {
        finish(*peer.sends.front().second, kBrief);
      }
      const Head head{message.size(), peer.received};
      start_sending(host, joined({reinterpret_cast<const char*>(&head), sizeof(head)}, start));
      if (rest.defined()) {
        start_sending(host, rest);
      }
      ++peer.sent;
    }
  }

  std::optional<std::string> receive(int host) override {
    const PlainTensors plain;
    Peer& peer = peers_[host];
    if (!peer.inbox.defined()) {
      peer.inbox = at::empty({sizeof(Head) + kStartBytes}, at::kByte);
    }
    if (!receive_into(peer.inbox, host)) {
      return std::nullopt;
    }
    Head head{};
    const auto* bytes = static_cast<const char*>(peer.inbox.const_data_ptr());
    std::memcpy(&head, bytes, sizeof(head));
    std::string message(bytes + sizeof(head), std::min(head.bytes, kStartBytes));
    if (head.bytes > kStartBytes) {
      const at::Tensor rest = at::empty({static_cast<std::int64_t>(head.bytes - kStartBytes)}, at::kByte);
      if (!receive_into(rest, host)) {
        return std::nullopt;
      }
      message.append(static_cast<const char*>(rest.const_data_ptr()), rest.nbytes());
    }
    peer.had = head.had;
    ++peer.received;
    return message;
  }

  // Gloo resets a connection as it closes, which loses what is still on its way. It sends only to a peer that
  // is ready, though, so once one more message has gone out, all earlier ones have arrived.
  void close(bool flush) override {
    const PlainTensors plain;
    const auto deadline = std::chrono::steady_clock::now() + kBrief;
    for (int host = 0; flush && host < gloo_->getSize(); ++host) {
      if (host != gloo_->getRank()) {
        send({}, std::span(&host, 1));
      }
    }
    for (const Peer& peer : peers_) {
      if (flush && !peer.sends.empty()) {
        const auto left =
            std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
        finish(*peer.sends.back().second, std::max(left, std::chrono::milliseconds(1)));
      }
    }
    interrupt_gloo(*gloo_);
  }

 private:
  // A message's first send has this head and so many of its bytes. A second has the rest.
  struct Head {
    std::size_t bytes;
    std::uint64_t had;  // how many messages its sender has received
  };
  static constexpr std::size_t kStartBytes = std::size_t{64} << 10U;

  struct Peer {
    // The sending thread's.
    std::deque<std::pair<std::uint64_t, WorkPtr>> sends;  // each with its message's number
    std::uint64_t sent = 0;
    // The receiving thread's.
    at::Tensor inbox;
    std::atomic<std::uint64_t> received = 0;
    std::atomic<std::uint64_t> had = 0;
  };

  static constexpr std::chrono::seconds kBrief{5};
  // The judge keeps the time of whoever waits for a message.
  static constexpr std::chrono::hours kYears{24 * 365 * 20};

  static at::Tensor joined(std::string_view first, std::string_view second) {
    at::Tensor tensor = at::empty({static_cast<std::int64_t>(first.size() + second.size())}, at::kByte);
    std::ranges::copy(second, std::ranges::copy(first, static_cast<char*>(tensor.mutable_data_ptr())).out);
    return tensor;
  }

  static bool finish(c10d::Work& work, std::chrono::milliseconds limit) {
    try {
      return work.wait(limit);
    } catch (const std::exception&) {
      return false;
    }
  }

  void start_sending(int host, at::Tensor tensor) {
    std::vector<at::Tensor> tensors{std::move(tensor)};
    try {
      peers_[host].sends.emplace_back(peers_[host].sent, gloo_->send(tensors, host, 0));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the receiving thread sees the end too
    }
  }

  bool receive_into(at::Tensor tensor, int host) {
    std::vector<at::Tensor> tensors{std::move(tensor)};
    try {
      return finish(*gloo_->recv(tensors, host, 0), kYears);
    } catch (const std::exception&) {
      return false;
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::vector<Peer> peers_;
};

std::unique_ptr<rank::Wire> make_gloo_wire(std::uintptr_t handle) {
  return std::make_unique<GlooWire>(handle);
}

[[maybe_unused]] const bool kWireIsInstalled = (rank::Wire::install(make_gloo_wire), true);

}  // namespace
}  // namespace instep::guard
