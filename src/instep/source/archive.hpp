// Saved source: a tar file, which any tar unpacks, followed by an index, which tar ignores.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "instep/source/walk.hpp"

namespace instep::source {

class Archive {
 public:
  struct Entry {
    Kind kind;
    std::uint32_t settled;  // the stamp was old enough that any later edit changes it
    std::uint32_t path_offset;
    std::uint32_t path_size;
    std::uint64_t offset;  // a file's text is in the tar part, and a link's target among the paths
    std::uint64_t size;
    Stamp stamp;
  };

  // Files that cannot be read, or have changed since `unchanged_since`, are left out. The archive appears
  // whole or not at all, and one that is already there stays. Returns whether this one took the place.
  static bool write(const std::string& path, const Listing& listing,
                    FileTime unchanged_since = FileTime::max());

  // Reads the index, and keeps nothing open.
  explicit Archive(std::string path);

  [[nodiscard]] const Entry* find(std::string_view path) const;
  // All that is below the folder, in order of path.
  [[nodiscard]] std::span<const Entry> below(std::string_view folder) const;
  [[nodiscard]] std::string_view path_of(const Entry& entry) const;
  [[nodiscard]] std::string_view target_of(const Entry& link) const;
  [[nodiscard]] std::string text_of(const Entry& file) const;

  // Whether the live file, which has this stamp, has the saved text.
  [[nodiscard]] bool is_current(const Entry& file, const std::string& live, const Stamp& stamp) const;
  // Whether writing this listing would save the same.
  [[nodiscard]] bool is_current(const Listing& listing) const;

 private:
  [[nodiscard]] std::vector<Entry>::const_iterator first_from(std::string_view path) const;

  std::string path_;
  std::array<std::int64_t, 3> identity_{};
  std::vector<Entry> entries_;  // in order of path
  std::string paths_;
};

}  // namespace instep::source
