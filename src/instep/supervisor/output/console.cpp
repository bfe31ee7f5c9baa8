#include "instep/supervisor/output/console.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "instep/supervisor/output/lines.hpp"

namespace instep::supervisor::output {
namespace {

// A writer that is left behind must not find its number reused. If this fails, so does each write.
os::Descriptor duplicate(int descriptor) {
  return os::Descriptor(::fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

}  // namespace

Console::Console(std::string name, int descriptor, std::shared_ptr<const Doorbell> doorbell)
    : terminal_(::isatty(descriptor) != 0 ? duplicate(descriptor) : os::Descriptor()),
      sink_(std::move(name), duplicate(descriptor), std::move(doorbell)) {}

void Console::write(Speaker& speaker, std::string_view text) {
  if (text.empty()) {
    return;
  }
  if (!sink_.admits(text.size())) {
    speaker.open_line = 0;  // What follows the gap starts a line of its own.
    return;
  }
  const bool continues = line_is_open_ && speaker.open_line == line_;
  if (!continues && std::exchange(speaker.open_line, 0) != 0 && text.front() == '\n') {
    text.remove_prefix(1);  // Its line has already been ended for it.
    if (text.empty()) {
      return;
    }
  }
  std::string woven(continues ? take_line(text) : line_is_open_ ? "\n" : "");
  for (; !text.empty(); ++line_) {
    woven.append(speaker.prefix).append(take_line(text));
  }
  line_is_open_ = woven.back() != '\n';
  speaker.open_line = line_is_open_ ? line_ : 0;
  sink_.push(woven);
}

void Console::say(std::string_view text) {
  if (text.empty()) {
    return;
  }
  std::string lines = std::exchange(line_is_open_, false) ? "\n" : "";
  sink_.push(lines.append(text).append(text.back() == '\n' ? "" : "\n"));
}

bool same_console(int first, int second) {
  if (::isatty(first) != 0 && ::isatty(second) != 0) {
    // /dev/tty is another file than the terminal that it stands for.
    unsigned first_device = 0;
    unsigned second_device = 0;
    if (::ioctl(first, TIOCGDEV, &first_device) == 0 && ::ioctl(second, TIOCGDEV, &second_device) == 0) {
      return first_device == second_device;
    }
  }
  struct stat one {};
  struct stat other {};
  return ::fstat(first, &one) == 0 && ::fstat(second, &other) == 0 && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
}

}  // namespace instep::supervisor::output
