#include "instep/os/socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>

namespace instep::os {
namespace {

constexpr std::size_t kMaxDescriptors = 4;

struct Address {
  explicit Address(const std::string& name)
      : length(static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                      name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1))) {}
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t length;
};

struct Envelope {
  Envelope(const char* data, std::size_t size) : part{const_cast<char*>(data), size} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * kMaxDescriptors)> control{};
  msghdr header{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

std::optional<pid_t> peer_of_own_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid()) {
    return std::nullopt;
  }
  return peer.pid;
}

template <typename Function>
auto uninterrupted(Function function) {
  auto result = function();
  while (result < 0 && errno == EINTR) {
    result = function();
  }
  return result;
}

}  // namespace

Descriptor listen_at(const std::string& name) {
  Descriptor listener(
      checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket"));
  const Address address(name);
  checked(bind(listener.get(), address.get(), address.length), "bind the supervisor's socket");
  checked(listen(listener.get(), SOMAXCONN), "listen");
  return listener;
}

std::optional<Connection> accept_own_user(const Descriptor& listener) {
  while (Descriptor socket{accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    if (const auto peer = peer_of_own_user(socket)) {
      return Connection{std::move(socket), *peer};
    }
  }
  return std::nullopt;
}

Descriptor connect_to(const std::string& name) {
  Descriptor link(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "open a socket"));
  const Address address(name);
  checked(uninterrupted([&] { return connect(link.get(), address.get(), address.length); }),
          "reach the supervisor");
  if (!peer_of_own_user(link)) {
    throw std::system_error(EACCES, std::generic_category(), "the supervisor belongs to another user");
  }
  return link;
}

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "open a pair of sockets");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

void make_nonblocking(const Descriptor& socket) {
  checked(fcntl(socket.get(), F_SETFL, O_NONBLOCK), "fcntl");
}

bool send_packet(const Descriptor& socket, const std::string& bytes, std::span<const int> descriptors) {
  Envelope envelope(bytes.data(), bytes.size());
  if (!descriptors.empty()) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  }
  envelope.header.msg_controllen = descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size_bytes());
  return uninterrupted([&] { return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL); }) >= 0;
}

std::optional<Packet> receive_packet(const Descriptor& socket) {
  Packet packet{.bytes = std::string(kMaxPacketBytes, '\0')};
  Envelope envelope(packet.bytes.data(), packet.bytes.size());
  const ssize_t size =
      uninterrupted([&] { return recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC); });
  if (size < 0) {
    return errno == EAGAIN ? std::nullopt : std::optional(Packet{});
  }
  packet.bytes.resize(static_cast<std::size_t>(size));
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    for (std::size_t offset = 0; CMSG_LEN(offset) < rights->cmsg_len; offset += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + offset, sizeof(number));
      packet.descriptors.emplace_back(number);
    }
  }
  return packet;
}

}  // namespace instep::os
