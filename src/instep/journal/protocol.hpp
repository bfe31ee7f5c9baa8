// What a rank and its supervisor say to each other, apart from the journal. Every request gets one reply.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "instep/journal/frames.hpp"
#include "instep/journal/record.hpp"

namespace instep::journal {

// Names the supervisor's socket in the environment of all that it starts.
inline constexpr const char* kSupervisorVariable = "_INSTEP_SUPERVISOR";
inline constexpr int kMaxWorldSize = 16384;

// How a group's CPU tensors travel.
enum class Route : std::uint8_t {
  stock,  // untouched, since not every member has a guard, or the user only observes
  gloo,
  shared_memory,
  two_levels,  // shared memory among the members on each host, and Gloo between hosts
};

// The reply carries the journal and the doorbell.
struct Hello {
  std::uint32_t version = 0;
  Interpreter interpreter;
  auto fields() { return std::tie(version, interpreter.layout, interpreter.library_folders); }
};

// Ranks that name one meeting place make one world.
struct Join {
  struct Answer {
    GroupId world = GroupId::none;  // its default group
    // For a world that spans hosts.
    std::uint16_t ranks_per_host = 0;
    std::uint16_t earlier_worlds = 0;  // at this meeting place, in this generation
  };

  std::string meeting_place;
  Rank rank = 0;
  std::int32_t size = 0;
  std::int64_t timeout_ms = 0;  // 0 where the user chose it
  auto fields() { return std::tie(meeting_place, rank, size, timeout_ms); }
};

// For a world whose meeting place has been used before, on this host alone. Its store may still hold the
// old world's keys, or be about to close.
struct AskReuse {
  enum class Answer : std::uint8_t { first_use, reused, reused_and_rank_0_is_late };

  GroupId world = GroupId::none;
  auto fields() { return std::tie(world); }
};

// Sent by members and others alike. The reply is the group's id, or none for a rank that is no member.
struct NewGroup {
  std::string name;
  std::vector<Rank> members;
  std::int64_t timeout_ms = 0;  // 0 where the user chose it
  auto fields() { return std::tie(name, members, timeout_ms); }
};

// Sent once Gloo has connected the group. The reply is the route, with the segment if it needs one.
struct AskRoute {
  GroupId group = GroupId::none;
  auto fields() { return std::tie(group); }
};

// Names the group through which a world's Jobs talk.
inline constexpr std::string_view kJobGroup = "Job";

// For that group. The reply carries its segment and its board, or nothing while a rank has yet to join.
struct AskBoard {
  GroupId group = GroupId::none;
  auto fields() { return std::tie(group); }
};

// How far a process's Jobs have come: the latest one's number, from 1, and below it that one's steps.
using Reach = std::uint64_t;
inline constexpr Reach kFirstReach = Reach{1} << 40U;

// The process holds Jobs from now on. The reply is its circle, which every attempt numbers alike.
struct JoinCircle {
  bool in_group = false;
  auto fields() { return std::tie(in_group); }
};

// The reply is how far the last attempt came. It carries the Job's copy, if there is one.
struct OpenJob {
  std::string name;
  std::string advice;  // for a verdict after which the job gives up
  auto fields() { return std::tie(name, advice); }
};

// Carries a sealed copy of a Job's state. With none, the last one is dropped: for a checkpoint that
// has come as far as `reach`, or for nothing if that is 0.
struct Deposit {
  std::string name;
  std::string path;  // where it goes if the run ends in failure
  Reach reach = 0;
  auto fields() { return std::tie(name, path, reach); }
};

// A holder's part in a hand-over.
struct Offer {
  enum class Stage : std::uint8_t { interrupted, at_rest, unable, given };
  enum class Answer : std::uint8_t { wait, give, done };

  Stage stage = Stage::unable;
  Reach reach = 0;
  auto fields() { return std::tie(stage, reach); }
};

// Something for the user and the run's events.
struct Note {
  std::string event;
  std::string text;
  std::string details;  // a JSON object, or empty
  Site site;
  auto fields() { return std::tie(event, text, details, site); }
};

// An exception is ending the process. The reply says whether a verdict will stand for its traceback.
struct Raised {
  enum class Cause : std::uint8_t {
    own,
    own_before_echo,  // it came first, and then a collective in a `finally` block failed
    echo,             // a collective failed because of another rank
  };

  Cause cause = Cause::own;
  std::string type;
  std::string message;
  std::string traceback;
  std::string hint;
  std::string file;
  std::int32_t line = 0;
  auto fields() { return std::tie(cause, type, message, traceback, hint, file, line); }
};

// The program's main function has returned.
struct Returned {
  static auto fields() { return std::tie(); }
};

// What the process has been waiting for since. The reply says whether to leave them behind.
struct Held {
  std::vector<pid_t> threads;
  std::vector<pid_t> children;
  std::vector<std::string> names;  // of the threads, then of the children
  auto fields() { return std::tie(threads, children, names); }
};

// The rank has stopped between two steps, so that a new host can be taken in.
struct Paused {
  static auto fields() { return std::tie(); }
};

// Stands for a few elements of one parameter. Values that lie close have marks that lie close.
struct Mark {
  float projection = 0;
  float norm = 0;
};

// Some parameters of a DDP replica, just before an update.
struct Glimpse {
  std::uint64_t subject = 0;  // the model and its optimizer, numbered alike on all ranks
  std::uint64_t updates = 0;
  std::vector<std::string> names;
  std::vector<Mark> marks;
  GroupId group = GroupId::none;
  Site site;
  auto fields() { return std::tie(subject, updates, names, marks, group, site); }
};

// The loop at this line trains on a shuffled order that it has had before.
struct RepeatedOrder {
  Site site;
  auto fields() { return std::tie(site); }
};

using Request = std::variant<Hello, Join, AskReuse, NewGroup, AskRoute, Raised, Returned, Held, AskBoard,
                             Note, JoinCircle, OpenJob, Deposit, Offer, Paused, Glimpse, RepeatedOrder>;

std::string encode(Request request);
// Nothing if the bytes are not one whole request.
std::optional<Request> decode_request(std::string_view bytes);

// Every reply is one number.
std::string encode_reply(std::uint64_t value);
std::optional<std::uint64_t> decode_reply(std::string_view bytes);

}  // namespace instep::journal
