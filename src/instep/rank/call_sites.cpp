#include "instep/rank/call_sites.hpp"

#include <unistd.h>

#include <algorithm>

namespace instep::rank {

using journal::Frame;
using journal::FrameReader;
using journal::Origin;

// What one position in one function means. Reading names and line tables is slow, so each thread keeps these.
struct CallSites::Known {
  enum class Owner : std::uint8_t { torch_or_python, package, user };

  const CallSites* of = nullptr;
  FrameReader::Position position;
  journal::Site site;
  Owner owner = Owner::torch_or_python;
  Origin origin = Origin::user;
  bool runs_engine = false;
};

namespace {

Origin origin_of(const Frame& frame) {
  if (frame.file.ends_with("torch/nn/parallel/distributed.py")) {
    if (frame.function == "__init__") {
      return Origin::ddp_setup;
    }
    if (frame.function == "_sync_module_buffers") {
      return Origin::ddp_buffers;
    }
    return frame.function == "_pre_forward" ? Origin::ddp_buckets : Origin::user;
  }
  if (frame.file.ends_with("torch/distributed/algorithms/join.py")) {
    return Origin::join;
  }
  const bool objects = frame.file.ends_with("torch/distributed/distributed_c10d.py") &&
                       frame.function.find("_object") != std::string::npos;
  return objects ? Origin::objects : Origin::user;
}

// DDP syncs buffers inside `_pre_forward`, so the innermost origin counts, unless it is part of a larger job.
Origin combine(Origin inner, Origin outer) {
  return inner == Origin::user || outer == Origin::ddp_setup || outer == Origin::join ? outer : inner;
}

}  // namespace

const CallSites::Known& CallSites::know(const FrameReader& reader, const FrameReader::Position& position) {
  constexpr std::size_t kHashes = 251;
  constexpr std::size_t kWays = 4;
  thread_local std::vector<Known> cache(kHashes * kWays);
  const auto holds = [&](const Known& entry) { return entry.of == this && entry.position == position; };
  // Several entries for each hash: two frames of one deep stack would otherwise evict each other at each
  // call.
  const auto entries = std::span(cache).subspan(position.instruction / 2 % kHashes * kWays, kWays);
  if (const auto found = std::ranges::find_if(entries, holds); found != entries.end()) {
    return *found;
  }
  std::shift_right(entries.begin(), entries.end(), 1);
  Known& known = entries[0];
  const std::vector<Frame> frame{reader.resolve(position)};
  known = {.of = this,
           .position = position,
           .origin = origin_of(frame[0]),
           .runs_engine = frame[0].function == "_engine_run_backward"};
  if (interpreter_.users_frame(frame) != nullptr) {
    known.owner = interpreter_.is_users(frame[0].file) ? Known::Owner::user : Known::Owner::package;
    known.site = {writer_.file_id(frame[0].file), static_cast<std::uint32_t>(frame[0].line)};
  }
  return known;
}

CallSite CallSites::find(const FrameReader& reader, journal::Address thread) {
  CallSite found{.from_engine = true};
  bool innermost = true;
  reader.walk(thread, [&](const FrameReader::Position& position) {
    const Known& known = know(reader, position);
    if (std::exchange(innermost, false)) {
      found.from_engine = known.runs_engine;
    }
    found.origin = combine(found.origin, known.origin);
    if (known.owner == Known::Owner::user || found.site.file == 0) {
      found.site = known.site;
    }
    return known.owner != Known::Owner::user;
  });
  return found;
}

CallSite CallSites::here() {
  return find(FrameReader(interpreter_.layout, FrameReader::kOwnThread),
              reinterpret_cast<journal::Address>(thread_state_()));
}

journal::Site CallSites::of_backward() {
  // Another thread's stack may change or vanish under us, so it is read as another process's would be.
  const FrameReader reader(interpreter_.layout, getpid());
  thread_local journal::Address last_caller = 0;
  const auto site_of = [&](journal::Address thread) {
    const CallSite found = find(reader, thread);
    return found.from_engine ? found.site : journal::Site{};
  };
  if (const journal::Site site = site_of(last_caller); site.file != 0) {
    return site;
  }
  for (const FrameReader::Thread& thread : reader.threads()) {
    if (const journal::Site site = site_of(thread.state); site.file != 0) {
      last_caller = thread.state;
      return site;
    }
  }
  return {};
}

}  // namespace instep::rank
