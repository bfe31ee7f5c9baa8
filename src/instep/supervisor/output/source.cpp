#include "instep/supervisor/output/source.hpp"

#include <array>

#include "instep/supervisor/output/channel.hpp"
#include "instep/supervisor/output/outlet.hpp"

namespace instep::supervisor::output {
namespace {

// On a terminal someone may be waiting for a prompt. Elsewhere whole lines matter more.
constexpr std::chrono::milliseconds kHoldOnTerminal{50};
constexpr std::chrono::milliseconds kHoldElsewhere{2000};

constexpr std::size_t kReadSize = std::size_t{64} << 10;

// A pseudo-terminal does not tell how much it holds, but it is less than this.
constexpr std::size_t kTerminalCapacity = std::size_t{128} << 10;

}  // namespace

Source::Source(os::Descriptor input, bool is_terminal, OutputRoute route, Console& console, Sink& files)
    : input_(std::move(input)),
      is_terminal_(is_terminal),
      route_(std::move(route)),
      console_(console),
      files_(files),
      speaker_{.prefix = route_.prefix},
      holder_(console.terminal() >= 0 ? kHoldOnTerminal : kHoldElsewhere),
      filter_(route_.prefix, route_.filters) {}

std::size_t Source::read(os::Time now) {
  if (ended_) {
    return 0;
  }
  std::array<char, kReadSize> buffer;
  const ssize_t count = ::read(input_.get(), buffer.data(), buffer.size());
  if (count <= 0) {
    // A pseudo-terminal ends with EIO.
    if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
      end();
    }
    return 0;
  }
  if (is_terminal_) {  // This follows a resized window with no need for SIGWINCH.
    copy_window_size(console_.terminal(), input_.get());
  }
  pass({buffer.data(), static_cast<std::size_t>(count)}, now);
  return static_cast<std::size_t>(count);
}

void Source::catch_up(os::Time now) {
  // Bounded, since a rank may write as fast as this reads.
  const std::size_t backlog = is_terminal_ ? kTerminalCapacity : unread_bytes(input_.get());
  for (std::size_t total = 0; total < backlog;) {
    const std::size_t count = read(now);
    if (count == 0) {
      break;
    }
    total += count;
  }
  console_.write(speaker_, holder_.release());
}

os::Time Source::expire(os::Time now) {
  if (holder_.deadline() <= now) {
    read(now);  // The rest of the line may have come while this stream was held back.
  }
  if (holder_.deadline() <= now) {
    console_.write(speaker_, holder_.release());
  }
  return holder_.deadline();
}

void Source::end() {
  ended_ = true;
  console_.write(speaker_, holder_.release());
  append(route_.filtered_file, filter_.end_line());
}

bool Source::held_back() const {
  const bool to_console = route_.console && !diverted_;
  const bool to_files = diverted_ || !route_.log_file.empty() || !route_.filtered_file.empty();
  return (to_console && console_.sink().holds_back()) || (to_files && files_.holds_back());
}

void Source::pass(std::string_view bytes, os::Time now) {
  append(route_.log_file, bytes);
  if (!route_.filtered_file.empty()) {
    append(route_.filtered_file, filter_.add(bytes));
  }
  if (diverted_) {
    append(route_.aftermath_file, bytes);
  } else if (route_.console) {
    console_.write(speaker_, holder_.add(bytes, now));
  }
}

void Source::append(const std::string& path, std::string_view text) {
  if (!path.empty() && !text.empty() && files_.admits(text.size())) {
    files_.push(text, path);
  }
}

}  // namespace instep::supervisor::output
