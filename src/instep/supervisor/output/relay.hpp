// Carries the ranks' output to the console and to log files, so that lines of different ranks never mix.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "instep/os/descriptor.hpp"

namespace instep::supervisor {

enum class Stream { out, err };

// Where one stream of one rank goes. An empty path is no file. Files are made on their first write.
struct OutputRoute {
  bool console = true;
  std::string prefix;  // starts each line on the console and in the filtered file
  std::string log_file;
  std::string filtered_file;  // shared by the ranks; gets the lines that contain one of `filters`
  std::vector<std::string> filters;
  std::string aftermath_file;  // takes the console's place while the stream is diverted
};

// All I/O that can block runs on the relay's own threads. Only `finish` ever makes its caller wait.
// A slow sink holds the ranks back. One that is closed, full or stuck for 5 s loses text, with one notice.
class Relay {
 public:
  Relay(int console_out, int console_err);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  // Returns the end that the rank writes to: a pseudo-terminal where the stream goes to a console
  // that is a terminal, so that progress bars and colours work, and a pipe otherwise.
  os::Descriptor open(Stream stream, OutputRoute route);

  // Prints instep's own lines on stderr, after all that the ranks had written before this call.
  void say(std::string text);

  // While on, the ranks' stderr goes to their aftermath files, so that a verdict stays the last word.
  // It takes effect after all that the ranks had written before this call, and in order with `say`.
  // A stream with no aftermath file stays on the console.
  void divert_errors(bool on);

  // Passes on what is left, and ends the streams. It waits for a sink only while that sink makes progress.
  // The destructor calls it too.
  void finish();

  // How much text the sinks could not take.
  [[nodiscard]] std::uint64_t dropped_bytes() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace instep::supervisor
