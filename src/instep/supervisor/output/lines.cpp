#include "instep/supervisor/output/lines.hpp"

#include <algorithm>
#include <utility>

namespace instep::supervisor::output {
namespace {

constexpr std::size_t kLongestLine = std::size_t{64} << 10;
constexpr auto kNone = std::string_view::npos;

}  // namespace

std::string_view take_line(std::string_view& text) {
  const auto end = text.find('\n');
  const std::string_view line = end == kNone ? text : text.substr(0, end + 1);
  text.remove_prefix(line.size());
  return line;
}

std::string LineHolder::add(std::string_view bytes, os::Time now) {
  std::string passing;
  if (const auto end = bytes.rfind('\n'); end != kNone) {
    passing = release().append(bytes.substr(0, end + 1));
    bytes.remove_prefix(end + 1);
  }
  if (held_.empty()) {
    since_ = now;
  }
  held_ += bytes;
  // A progress bar redraws its line and may never end it.
  if (bytes.find('\r') != kNone || held_.size() >= kLongestLine) {
    passing += release();
  }
  return passing;
}

std::string LineHolder::release() { return std::exchange(held_, {}); }

LineFilter::LineFilter(std::string prefix, std::vector<std::string> needles)
    : prefix_(std::move(prefix)), needles_(std::move(needles)) {}

std::string LineFilter::add(std::string_view bytes) {
  std::string picked;
  while (!bytes.empty()) {
    line_ += take_line(bytes);
    if (line_.back() == '\n' || line_.size() >= kLongestLine) {
      picked += end_line();
    }
  }
  return picked;
}

std::string LineFilter::end_line() {
  const std::string line = std::exchange(line_, {});
  const auto in_line = [&](const std::string& needle) { return line.find(needle) != kNone; };
  if (line.empty() || std::none_of(needles_.begin(), needles_.end(), in_line)) {
    return {};
  }
  return prefix_ + line + (line.back() == '\n' ? "" : "\n");
}

}  // namespace instep::supervisor::output
