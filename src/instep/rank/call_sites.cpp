#include "instep/rank/call_sites.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

namespace instep::rank {

using journal::Frame;
using journal::FrameReader;
using journal::Origin;
using journal::Owner;

// What one position in one function means. Reading names and line tables is slow, so each thread keeps these.
struct CallSites::Known {
  const CallSites* of = nullptr;
  FrameReader::Position position;
  journal::Site site;
  Owner owner = Owner::torch_or_python;
  Origin origin = Origin::user;
  bool runs_engine = false;
  bool enters_graph = false;
};

namespace {

struct Source {
  std::string_view path;      // any part of it
  std::string_view function;  // empty for all
  Origin origin;
};

constexpr auto kSources = std::to_array<Source>({
    {"torch/nn/parallel/distributed.py", "__init__", Origin::ddp_setup},
    {"torch/nn/parallel/distributed.py", "_sync_module_buffers", Origin::ddp_buffers},
    {"torch/nn/parallel/distributed.py", "_pre_forward", Origin::ddp_buckets},
    {"torch/distributed/algorithms/join.py", "", Origin::join},
    {"torch/distributed/checkpoint/state_dict", "", Origin::checkpoint},
    {"torch/distributed/tensor/", "", Origin::dtensor},
    {"torch/distributed/fsdp/", "", Origin::fsdp},
    {"torch/distributed/pipelining/", "", Origin::pipeline},
    {"/trainer/trainer.py", "save_checkpoint", Origin::checkpoint},
    {"/trainer/trainer.py", "_validate_impl", Origin::evaluation},
    {"/trainer/trainer.py", "_test_impl", Origin::evaluation},
    {"/logger_connector/result.py", "", Origin::metric},
    {"fabric/fabric.py", "save", Origin::checkpoint},
    {"/torchmetrics/metric.py", "_sync_dist", Origin::metric},
    {"/accelerate/accelerator.py", "save_state", Origin::checkpoint},
    {"/accelerate/accelerator.py", "gather_for_metrics", Origin::metric},
    {"/transformers/trainer.py", "evaluation_loop", Origin::evaluation},
});

Origin origin_of(const Frame& frame) {
  if (frame.file.ends_with("torch/distributed/distributed_c10d.py")) {
    return frame.function.find("_object") != std::string::npos ? Origin::objects : Origin::user;
  }
  const auto* source = std::ranges::find_if(kSources, [&](const Source& it) {
    return frame.file.find(it.path) != std::string::npos &&
           (it.function.empty() || it.function == frame.function);
  });
  return source == kSources.end() ? Origin::user : source->origin;
}

// DDP syncs buffers inside `_pre_forward`, so the innermost origin counts, unless it is part of a larger job.
Origin combine(Origin inner, Origin outer) {
  const bool is_a_means = inner == Origin::user || (inner == Origin::objects && outer > Origin::objects) ||
                          (inner == Origin::dtensor && outer == Origin::checkpoint);
  return is_a_means || outer == Origin::ddp_setup || outer == Origin::join ? outer : inner;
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
  const Frame frame = reader.resolve(position);
  const Owner owner = interpreter_.owner_of(frame.file);
  known = {.of = this,
           .position = position,
           .owner = owner,
           .origin = owner == Owner::user ? Origin::user : origin_of(frame),
           .runs_engine = frame.function == "_engine_run_backward",
           .enters_graph = enters_graph(frame)};
  if (owner != Owner::torch_or_python) {
    known.site = {writer_.file_id(frame.file), static_cast<std::uint32_t>(frame.line)};
  }
  return known;
}

CallSite CallSites::find(const FrameReader& reader, journal::Address thread) {
  CallSite found{.from_engine = true};
  bool innermost = true;
  bool rewritten = false;
  Owner best = Owner::torch_or_python;
  reader.walk(thread, [&](const FrameReader::Position& position) {
    const Known& known = know(reader, position);
    if (std::exchange(innermost, false)) {
      found.from_engine = known.runs_engine;
    }
    found.origin = combine(found.origin, known.origin);
    const Owner owner = weigh(known.owner, std::exchange(rewritten, known.enters_graph));
    if (owner > best) {
      best = owner;
      found.site = known.site;
    }
    return best != Owner::user;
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
