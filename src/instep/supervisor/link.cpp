#include "instep/supervisor/link.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstring>

namespace instep::supervisor {
namespace {

using cluster::LinkFrame;

constexpr std::size_t kMaxUnsentBytes = std::size_t{256} << 20U;
constexpr int kReadsPerTurn = 128;

}  // namespace

Link::Link(os::Program program, const std::vector<cluster::HostId>& mailboxes) {
  std::array<int, 2> ends{};
  os::checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "open a pair of sockets");
  socket_ = os::Descriptor(ends[0]);
  const os::Descriptor theirs(ends[1]);
  // c10d logs each lost connection with a stack trace, and a verdict says it better.
  const os::Descriptor nowhere(os::checked(open("/dev/null", O_WRONLY | O_CLOEXEC), "open /dev/null"));
  for (const cluster::HostId mailbox : mailboxes) {
    program.argv.push_back(std::to_string(mailbox));
  }
  program.in = theirs.get();
  program.err = nowhere.get();
  pid_ = os::start(program);
  handle_ = os::open_process(pid_);
}

Link::~Link() {
  if (socket_) {
    os::send_signal(pid_, handle_, SIGKILL);
  }
}

void Link::send(const std::vector<cluster::Dispatch>& dispatches) {
  for (const auto& [kind, number, letter] : dispatches) {
    const LinkFrame frame{kind, static_cast<std::uint32_t>(letter.size()), number};
    unsent_.append(reinterpret_cast<const char*>(&frame), sizeof(frame)).append(letter);
  }
  write();
}

void Link::write() {
  std::size_t sent = 0;
  for (ssize_t size = 1; socket_ && size > 0 && sent < unsent_.size(); sent += std::max<ssize_t>(size, 0)) {
    size = ::send(socket_.get(), &unsent_[sent], unsent_.size() - sent, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
  unsent_.erase(0, socket_ ? sent : std::string::npos);
  if (socket_ && unsent_.size() > kMaxUnsentBytes) {
    os::send_signal(pid_, handle_, SIGKILL);
  } else if (socket_ && closing_ && unsent_.empty()) {
    shutdown(socket_.get(), SHUT_WR);
  }
}

void Link::close() {
  closing_ = true;
  write();
}

std::vector<Link::Letter> Link::receive() {
  std::array<char, 65536> buffer;  // NOLINT(*-member-init)
  for (int reads = 0; socket_ && reads < kReadsPerTurn; ++reads) {
    const ssize_t size = recv(socket_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) {
      break;
    }
    if (size <= 0) {
      socket_.close();
    } else {
      unread_.append(buffer.data(), size);
    }
  }
  std::vector<Letter> letters;
  std::string_view rest = unread_;
  for (LinkFrame frame; rest.size() >= sizeof(frame); rest.remove_prefix(sizeof(frame) + frame.size)) {
    std::memcpy(&frame, rest.data(), sizeof(frame));
    if (rest.size() - sizeof(frame) < frame.size) {
      break;
    }
    letters.push_back({frame.number, std::string(rest.substr(sizeof(frame), frame.size))});
  }
  unread_.erase(0, unread_.size() - rest.size());
  return letters;
}

pollfd Link::interest() const {
  return {socket_.get(), static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

}  // namespace instep::supervisor
