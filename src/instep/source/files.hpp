// Paths, and what the file system says about them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace instep::source {

// By the clock that dates files.
using FileTime = std::chrono::sys_time<std::chrono::nanoseconds>;

// Changes whenever a file's text does, unless both changes fall in one tick of the file system's clock.
struct Stamp {
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  FileTime modified;
  FileTime changed;  // unlike `modified`, no tool can set it back

  bool operator==(const Stamp&) const = default;
};

// Whether the stamp is so old that any further edit changes it. The coarsest file clock ticks every 2 s.
inline bool is_settled(const Stamp& stamp, FileTime now = std::chrono::system_clock::now()) {
  return stamp.changed < now - std::chrono::seconds(3);
}

// Empty unless this is a regular file.
std::optional<Stamp> stamp_of(const std::string& path);
// Empty unless this is a readable regular file of at most `limit` bytes.
std::optional<std::string> read_file(const std::string& path, std::uint64_t limit);
std::optional<std::string> read_link(const std::string& path);
bool exists(const std::string& path);

std::string join(std::string_view folder, std::string_view name);
// Of an absolute path. The root is its own parent.
std::string parent_of(std::string_view path);
bool is_within(std::string_view path, std::string_view folder);

using LinkReader = std::function<std::optional<std::string>(const std::string& path)>;
// The absolute path with no links, `.` or `..`. It need not exist. Empty if the links make a loop.
std::optional<std::string> resolve(std::string_view path, const LinkReader& link_at);

}  // namespace instep::source
