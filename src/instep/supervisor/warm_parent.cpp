// The other end of this protocol is python/instep/warm/_parent.py.

#include "instep/supervisor/warm_parent.hpp"

#include <poll.h>

#include <array>
#include <charconv>
#include <csignal>

#include "instep/os/socket.hpp"

namespace instep::supervisor {
namespace {

// A fork takes milliseconds, and no rank needs watching meanwhile.
constexpr int kMillisecondsToFork = 10'000;

std::string encode(const os::Program& program) {
  std::string bytes = std::to_string(program.argv.size());
  for (const auto* words : {&program.argv, &program.environment}) {
    for (const std::string& word : *words) {
      bytes += '\0' + word;
    }
  }
  return bytes;
}

}  // namespace

void WarmParent::start() {
  if (std::exchange(started_, true)) {
    return;
  }
  try {
    auto [ours, theirs] = os::socket_pair();
    os::Program program = program_;
    program.in = theirs.get();
    program.own_session = program.expendable = true;
    pid_ = os::start(program);
    os::make_nonblocking(ours);
    link_ = std::move(ours);
  } catch (const std::system_error& error) {
    reason_ = error.what();
  }
}

void WarmParent::note_ending() {
  pid_ = 0;
  dismiss("the warm parent has ended");
}

void WarmParent::ask() {
  if (link_) {
    os::send_packet(link_, "ready?");
  }
}

WarmParent::Readiness WarmParent::readiness() {
  const auto answer = link_ ? os::receive_packet(link_) : os::Packet{};
  if (!answer) {
    return Readiness::unknown;
  }
  if (answer->bytes == "yes") {
    return Readiness::ready;
  }
  constexpr std::string_view kNo = "no:";
  if (answer->bytes == kNo) {
    return Readiness::unusable;  // it has nothing to offer so far
  }
  dismiss(answer->bytes.starts_with(kNo) ? answer->bytes.substr(kNo.size()) : "the warm parent has ended");
  return Readiness::unusable;
}

std::optional<pid_t> WarmParent::fork(const os::Program& program) {
  const auto or_ours = [](int stream, int ours) { return stream < 0 ? ours : stream; };
  const std::array streams{or_ours(program.in, STDIN_FILENO), or_ours(program.out, STDOUT_FILENO),
                           or_ours(program.err, STDERR_FILENO)};
  pollfd answered{link_.get(), POLLIN, 0};
  if (link_ && os::send_packet(link_, encode(program), streams) &&
      poll(&answered, 1, kMillisecondsToFork) > 0) {
    const std::string text = os::receive_packet(link_).value_or(os::Packet{}).bytes;
    if (pid_t child = 0; std::from_chars(text.data(), text.data() + text.size(), child).ec == std::errc{}) {
      return child;
    }
  }
  // The child itself answers. One that comes too late finds the link closed, and exits.
  dismiss("the warm parent could not fork");
  return std::nullopt;
}

void WarmParent::dismiss(std::string reason) {
  if (link_) {
    link_.close();
    reason_ = std::move(reason);
  }
  if (pid_ != 0) {
    kill(pid_, SIGKILL);
  }
}

}  // namespace instep::supervisor
