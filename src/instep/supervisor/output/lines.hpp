// Cuts a stream's bytes at the ends of lines. It does no I/O, and takes time as an argument.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "instep/os/clock.hpp"

namespace instep::supervisor::output {

// Keeps an unfinished line back for a while, since `python -u` writes a line in pieces.
class LineHolder {
 public:
  explicit LineHolder(os::Duration patience) : patience_(patience) {}

  // Returns the text that may pass now.
  std::string add(std::string_view bytes, os::Time now);
  std::string release();
  [[nodiscard]] os::Time deadline() const { return held_.empty() ? os::kNever : since_ + patience_; }

 private:
  os::Duration patience_;
  std::string held_;
  os::Time since_;
};

// Picks the lines that contain one of some strings.
class LineFilter {
 public:
  LineFilter(std::string prefix, std::vector<std::string> needles);

  // Both return whole lines, each with the prefix.
  std::string add(std::string_view bytes);
  std::string end_line();

 private:
  std::string prefix_;
  std::vector<std::string> needles_;
  std::string line_;
};

// Removes the first line from `text` and returns it, with its newline if it has one.
std::string_view take_line(std::string_view& text);

}  // namespace instep::supervisor::output
