// The pipe or pseudo-terminal between a rank and the relay.
#pragma once

#include "instep/os/descriptor.hpp"

namespace instep::supervisor::output {

struct Channel {
  os::Descriptor relay_end;  // never blocks
  os::Descriptor rank_end;
  bool is_terminal = false;
};

// A pseudo-terminal of the size of `terminal`. A pipe if that is -1, or the system has none to give.
Channel open_channel(int terminal);

void copy_window_size(int from, int to);

}  // namespace instep::supervisor::output
