// One stream of one rank: reads it without blocking, and hands its bytes to the sinks of its route.
#pragma once

#include <string>
#include <string_view>

#include "instep/os/clock.hpp"
#include "instep/supervisor/output/console.hpp"
#include "instep/supervisor/output/lines.hpp"
#include "instep/supervisor/output/relay.hpp"

namespace instep::supervisor::output {

class Source {
 public:
  Source(os::Descriptor input, bool is_terminal, OutputRoute route, Console& console, Sink& files);

  // Reads once, and returns how many bytes came.
  std::size_t read(os::Time now);

  // Passes on all that the rank has written so far, also an unfinished line, and even to a full sink.
  void catch_up(os::Time now);

  // Passes on an unfinished line whose time is up, and returns when to ask again.
  os::Time expire(os::Time now);

  // Passes on what is held. Nothing more is read.
  void end();

  void divert(bool on) { diverted_ = on && route_.console && !route_.aftermath_file.empty(); }

  [[nodiscard]] bool held_back() const;
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] bool shows_on(const Console& console) const {
    return route_.console && &console == &console_;
  }
  [[nodiscard]] int descriptor() const { return input_.get(); }

 private:
  void pass(std::string_view bytes, os::Time now);
  void append(const std::string& path, std::string_view text);

  os::Descriptor input_;
  bool is_terminal_;
  OutputRoute route_;
  Console& console_;
  Sink& files_;
  Speaker speaker_;
  LineHolder holder_;
  LineFilter filter_;
  bool diverted_ = false;
  bool ended_ = false;
};

}  // namespace instep::supervisor::output
