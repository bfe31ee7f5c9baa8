// Finds the user's line behind a call, at the time of the call and without the GIL.
#pragma once

#include <atomic>

#include "instep/journal/frames.hpp"
#include "instep/journal/journal.hpp"

namespace instep::rank {

struct CallSite {
  journal::Site site;
  journal::Origin origin = journal::Origin::user;
  // No Python code lies between autograd's engine and the call.
  bool from_engine = false;
};

class CallSites {
 public:
  using ThreadState = void* (*)();

  CallSites(journal::Interpreter interpreter, ThreadState thread_state, journal::Writer& writer)
      : interpreter_(std::move(interpreter)), thread_state_(thread_state), writer_(writer) {}

  [[nodiscard]] CallSite here();
  // For autograd's device threads, which have no line of their own: that of the thread that called backward.
  [[nodiscard]] journal::Site of_backward();

 private:
  struct Known;

  const Known& know(const journal::FrameReader& reader, const journal::FrameReader::Position& position);
  CallSite find(const journal::FrameReader& reader, journal::Address thread);

  journal::Interpreter interpreter_;
  ThreadState thread_state_;
  journal::Writer& writer_;
};

}  // namespace instep::rank
