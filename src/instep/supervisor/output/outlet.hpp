// The writes that may block: to a console, or to log files by path. Only a sink's thread makes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <system_error>

#include "instep/os/descriptor.hpp"

namespace instep::supervisor::output {

struct Written {
  std::size_t bytes = 0;
  std::error_code error;
};

// Writes the start of `text`, in a piece small enough that a slow reader shows as progress.
Written write_some(int descriptor, std::string_view text);

// How many bytes a pipe holds. It works on either end.
std::size_t unread_bytes(int pipe);

class LogFiles {
 public:
  explicit LogFiles(std::int64_t rotate_at = std::int64_t{256} << 20U) : rotate_at_(rotate_at) {}

  // Appends the start of `text`, making the file and its folders on need. A file that has reached
  // `rotate_at` bytes becomes PATH.1, and the three newest such files are kept.
  Written append_some(const std::string& path, std::string_view text);

 private:
  std::int64_t rotate_at_;
  std::map<std::string, os::Descriptor> open_;
};

}  // namespace instep::supervisor::output
