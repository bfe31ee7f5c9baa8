// Lets other threads wake the relay's reader out of epoll.
#pragma once

#include <sys/eventfd.h>

#include "instep/os/descriptor.hpp"

namespace instep::supervisor::output {

class Doorbell {
 public:
  [[nodiscard]] int descriptor() const { return event_.get(); }
  void ring() const { eventfd_write(event_.get(), 1); }
  void clear() const {
    eventfd_t rings = 0;
    eventfd_read(event_.get(), &rings);
  }

 private:
  os::Descriptor event_{os::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")};
};

}  // namespace instep::supervisor::output
