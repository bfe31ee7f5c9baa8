// Unix sockets that keep message boundaries, carry descriptors, and admit only this user.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "instep/os/descriptor.hpp"

namespace instep::os {

inline constexpr std::size_t kMaxPacketBytes = std::size_t{96} * 1024;

struct Packet {
  std::string bytes;  // empty once the peer has closed
  std::vector<Descriptor> descriptors;
};

struct Connection {
  Descriptor socket;
  pid_t peer = 0;
};

// `name` is in the abstract namespace, so no file is left behind. The listener does not block.
Descriptor listen_at(const std::string& name);
// The next connection from a process of this user, if one is waiting. It does not block.
std::optional<Connection> accept_own_user(const Descriptor& listener);
// Blocks, as do calls on its result. Throws unless the listener belongs to this user.
Descriptor connect_to(const std::string& name);

std::pair<Descriptor, Descriptor> socket_pair();
void make_nonblocking(const Descriptor& socket);

// False if the peer has gone, or has stopped reading.
bool send_packet(const Descriptor& socket, const std::string& bytes, std::span<const int> descriptors = {});
// Nothing if a socket that does not block has no packet.
std::optional<Packet> receive_packet(const Descriptor& socket);

}  // namespace instep::os
