#include "instep/supervisor/output/outlet.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <climits>
#include <filesystem>

namespace instep::supervisor::output {
namespace {

// Each restart brings new paths, so the old ones must be closed at some point.
constexpr std::size_t kMostOpenFiles = 128;
constexpr int kOlderFilesKept = 3;

std::error_code last_error() { return {errno, std::generic_category()}; }

Written write_once(int descriptor, std::string_view text) {
  while (true) {
    const ssize_t count = ::write(descriptor, text.data(), text.size());
    if (count > 0) {
      return {.bytes = static_cast<std::size_t>(count)};
    }
    if (count == 0) {
      return {.error = std::make_error_code(std::errc::io_error)};
    }
    if (errno == EAGAIN) {  // Another program that shares the console set O_NONBLOCK.
      pollfd room{.fd = descriptor, .events = POLLOUT};
      ::poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return {.error = last_error()};
    }
  }
}

void rotate(const std::string& path) {
  for (int age = kOlderFilesKept; age > 0; --age) {
    const std::string newer = age == 1 ? path : path + "." + std::to_string(age - 1);
    std::error_code ignored;
    std::filesystem::rename(newer, path + "." + std::to_string(age), ignored);
  }
}

}  // namespace

Written write_some(int descriptor, std::string_view text) {
  if (text.size() > PIPE_BUF) {
    // Such a write is atomic, so whole lines stay whole even where other programs share the pipe.
    text = text.substr(0, PIPE_BUF);
    if (const auto end = text.rfind('\n'); end != std::string_view::npos) {
      text = text.substr(0, end + 1);
    }
  }
  return write_once(descriptor, text);
}

std::size_t unread_bytes(int pipe) {
  int count = 0;
  return ::ioctl(pipe, FIONREAD, &count) == 0 ? static_cast<std::size_t>(count) : 0;
}

Written LogFiles::append_some(const std::string& path, std::string_view text) {
  auto file = open_.find(path);
  if (file == open_.end()) {
    if (open_.size() == kMostOpenFiles) {
      open_.clear();
    }
    std::error_code error;
    if (const auto folder = std::filesystem::path(path).parent_path(); !folder.empty()) {
      std::filesystem::create_directories(folder, error);
    }
    os::Descriptor opened(::open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666));
    if (!opened) {
      return {.error = error ? error : last_error()};
    }
    file = open_.emplace(path, std::move(opened)).first;
  }
  const Written written = write_once(file->second.get(), text);
  // At the end of a line, unless lines do not end.
  const bool line_ended = written.bytes > 0 && text[written.bytes - 1] == '\n';
  if (::lseek(file->second.get(), 0, SEEK_CUR) >= (line_ended ? 1 : 2) * rotate_at_) {
    open_.erase(file);
    rotate(path);
  }
  return written;
}

}  // namespace instep::supervisor::output
