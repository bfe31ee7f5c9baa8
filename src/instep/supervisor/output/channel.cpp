#include "instep/supervisor/output/channel.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <array>
#include <cstdlib>
#include <optional>

namespace instep::supervisor::output {
namespace {

std::optional<Channel> open_terminal() {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  os::Descriptor relay_end(::posix_openpt(kFlags));
  std::array<char, 64> name{};
  if (!relay_end || ::grantpt(relay_end.get()) != 0 || ::unlockpt(relay_end.get()) != 0 ||
      ::ptsname_r(relay_end.get(), name.data(), name.size()) != 0) {
    return std::nullopt;
  }
  os::Descriptor rank_end(::open(name.data(), kFlags));
  termios modes{};
  if (!rank_end || ::tcgetattr(rank_end.get(), &modes) != 0) {
    return std::nullopt;
  }
  // The real terminal processes the output. Doing it here too would put carriage returns in the logs.
  modes.c_oflag &= ~tcflag_t{OPOST};
  if (::tcsetattr(rank_end.get(), TCSANOW, &modes) != 0) {
    return std::nullopt;
  }
  return Channel{.relay_end = std::move(relay_end), .rank_end = std::move(rank_end), .is_terminal = true};
}

Channel open_pipe() {
  std::array<int, 2> ends{};
  os::checked(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
  return {.relay_end = os::Descriptor(ends[0]), .rank_end = os::Descriptor(ends[1])};
}

}  // namespace

Channel open_channel(int terminal) {
  auto pseudo = terminal >= 0 ? open_terminal() : std::nullopt;
  Channel channel = pseudo ? std::move(*pseudo) : open_pipe();
  if (channel.is_terminal) {
    copy_window_size(terminal, channel.relay_end.get());
  }
  os::checked(::fcntl(channel.relay_end.get(), F_SETFL, O_NONBLOCK), "fcntl");
  return channel;
}

void copy_window_size(int from, int to) {
  winsize size{};
  if (::ioctl(from, TIOCGWINSZ, &size) == 0) {
    ::ioctl(to, TIOCSWINSZ, &size);
  }
}

}  // namespace instep::supervisor::output
