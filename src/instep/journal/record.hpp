// What a rank writes in its journal.
#pragma once

#include <cstdint>

#include "instep/journal/call.hpp"

namespace instep::journal {

enum class GroupId : std::uint32_t { none };
// A record's position in its journal, by which later records refer to it.
enum class Serial : std::uint64_t {};

// Each lane of a group numbers its collectives by itself.
enum class Lane : std::uint8_t { setup, cpu, device };

// The part of PyTorch, or of a framework, that made a call on the user's behalf.
enum class Origin : std::uint8_t {
  user,
  ddp_setup,
  ddp_buffers,
  ddp_buckets,
  ddp_gradients,
  join,
  objects,
  // Hints name these in this order.
  checkpoint,
  evaluation,
  metric,
  dtensor,
  fsdp,
  pipeline,
};

// A line of the user's own code.
struct Site {
  std::uint32_t file = 0;  // counts the journal's file names from 1; 0 is unknown
  std::uint32_t line = 0;
};

struct Record {
  enum class Kind : std::uint8_t {
    call,
    wait_began,        // `thread` sleeps until `subject` finishes
    future_taken,      // somebody may wait for `subject`, out of sight
    wait_ended,        // it runs again
    wait_failed,       // a wait for `subject` raised
    timed_out,         // `subject` passed a timeout that the user had set, which breaks its group
    received,          // `subject`, a recv from any rank, met the send of `call.root`
    withdrawn,         // a call was refused, or ran unseen, so the group's numbers can no longer be trusted
    unfinished,        // `subject`, described again, is the group's oldest call that the device still has
    caught_up,         // that is no longer so
    device_error,      // the backend has had an asynchronous error, with `subject` unfinished
    device_timed_out,  // likewise, for a timeout that the user had set
    drain_began,       // `thread` sleeps until its collectives in `group` finish, to destroy the group
    closed,            // the rank has destroyed `group`
    exiting,           // the program has ended, and the interpreter shuts down
  };

  Kind kind = Kind::call;
  Lane lane = Lane::cpu;
  Origin origin = Origin::user;
  bool blocking : 1 = false;   // the rank cannot get far without this call's result
  bool unwinding : 1 = false;  // an exception is on its way up
  bool at_exit : 1 = false;    // the group is closed because the program ends
  bool in_step : 1 = false;    // a rank that has sealed the step will drain this call, or show a mismatch
  GroupId group = GroupId::none;
  Call call;
  Site site;
  Serial subject{};
  std::int32_t thread = 0;
  std::uint32_t backward_passes = 0;  // with DDP gradients, so far
  std::uint32_t timeout_ms = 0;       // of a call or a wait, where the user set one
  std::uint32_t unused = 0;
};
static_assert(sizeof(Record) == 64);

// A rank's wait for a batch.
struct DataWait {
  std::int32_t worker = 0;  // its pid, or 0 if the rank does not wait
  std::int64_t sample = -1;
};

}  // namespace instep::journal
