// One console that many streams share: it adds their prefixes, and keeps each line to one of them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "instep/os/descriptor.hpp"
#include "instep/supervisor/output/sink.hpp"

namespace instep::supervisor::output {

// What a console remembers about one stream.
struct Speaker {
  std::string prefix;
  std::uint64_t open_line = 0;  // the number of the line that it left unfinished, if any
};

class Console {
 public:
  Console(std::string name, int descriptor, std::shared_ptr<const Doorbell> doorbell);

  void write(Speaker& speaker, std::string_view text);

  // Writes instep's own lines, however full the queue is.
  void say(std::string_view text);

  // The console's descriptor if it is a terminal, or -1.
  [[nodiscard]] int terminal() const { return terminal_.get(); }
  Sink& sink() { return sink_; }

 private:
  os::Descriptor terminal_;
  Sink sink_;
  std::uint64_t line_ = 0;  // counts the lines begun
  bool line_is_open_ = false;
};

// True if text written to the two lands in the same place, as after `2>&1`.
bool same_console(int first, int second);

}  // namespace instep::supervisor::output
