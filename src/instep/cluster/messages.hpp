// What the hosts' supervisors and their coordinator say to each other.
#pragma once

#include <variant>

#include "instep/cluster/testimony.hpp"
#include "instep/judge/lookout.hpp"
#include "instep/judge/pace.hpp"

namespace instep::cluster {

// One launch of the ranks on one set of hosts. It counts from 1.
using Generation = std::uint32_t;
// What hosts must agree on, by name.
using Terms = std::vector<std::pair<std::string, std::string>>;

// The first two messages each way keep their form in all versions, so that hosts whose versions differ can
// be told so.

struct Knock {
  static auto fields() { return std::tie(); }
};

// Its envelope has the coordinator's session, which no earlier job's messages can have.
struct Challenge {
  static auto fields() { return std::tie(); }
};

struct Apply {
  std::string name;
  std::optional<int> node_rank;
  Terms terms;
  auto fields() { return std::tie(name, node_rank, terms); }
};

struct Refusal {
  std::string reason;
  auto fields() { return std::tie(reason); }
};

// A host sends this now and then, and when it changes.
struct Pulse {
  enum class Stage : std::uint8_t { over, running, stopping };

  Generation generation = 0;  // the last that it took part in
  Stage stage = Stage::over;
  int status = 0;  // of its ranks so far
  std::optional<judge::Kind> verdict;
  int signal = 0;  // that its supervisor has had
  bool has_job = false;
  bool refused = false;  // the Job has said that it cannot go on
  bool paused = false;
  auto fields() { return std::tie(generation, stage, status, verdict, signal, has_job, refused, paused); }
  bool operator==(const Pulse&) const = default;
};

struct Beat {
  bool has_job = false;
  auto fields() { return std::tie(has_job); }
};

// Who has come, or why the receiver must wait.
struct Roll {
  std::string text;
  int present = 0;
  auto fields() { return std::tie(text, present); }
};

struct Plan {
  Generation generation = 0;
  int place = 0;  // of the receiver
  std::vector<std::string> hosts;
  int restarts = 0;
  std::string reason;  // for all but the first
  std::uint64_t seed = 0;
  std::string run_id;
  auto fields() { return std::tie(generation, place, hosts, restarts, reason, seed, run_id); }
};

struct Probe {
  Generation generation = 0;
  std::vector<WorldProbe> worlds;
  auto fields() { return std::tie(generation, worlds); }
};

struct Report {
  Generation generation = 0;
  std::vector<WorldReport> worlds;
  auto fields() { return std::tie(generation, worlds); }
};

// A notice or a warning.
struct Word {
  bool is_warning = false;
  judge::Verdict about;
  auto fields() { return std::tie(is_warning, about); }
};

struct Outlook {
  bool restart = false;
  std::string reason;  // for the user; empty where nobody expects a restart
  auto fields() { return std::tie(restart, reason); }
};

// From a host, it is a verdict that this host has reached alone, and that has ended its ranks.
struct Ruling {
  Generation generation = 0;
  WorldKey world = kLaunch;
  judge::Verdict verdict;
  std::vector<judge::RankDetail> details;  // of a few ranks, the culprits first
  Outlook outlook;
  auto fields() { return std::tie(generation, world, verdict, details, outlook); }
};

struct Order {
  enum class Kind : std::uint8_t { wind_up, signal, pause, go_on };

  Generation generation = 0;
  Kind kind = Kind::wind_up;
  int signal = 0;
  std::string reason;
  auto fields() { return std::tie(generation, kind, signal, reason); }
};

struct End {
  int status = 0;
  std::string reason;
  auto fields() { return std::tie(status, reason); }
};

struct Farewell {
  static auto fields() { return std::tie(); }
};

// One for each of the host's ranks.
struct Laps {
  Generation generation = 0;
  std::vector<judge::Lap> laps;
  auto fields() { return std::tie(generation, laps); }
};

using FromHost = std::variant<Knock, Apply, Pulse, Report, Ruling, Farewell, Laps, judge::Sighting>;
using FromCoordinator = std::variant<Challenge, Refusal, Beat, Roll, Plan, Probe, Word, Ruling, Order, End>;

// `now` is the time on the clock of whoever calls. Decoding gives nothing unless the bytes are one message.
std::string encode(const FromHost& message, Time now);
std::string encode(const FromCoordinator& message, Time now);
std::optional<FromHost> decode_from_host(std::string_view bytes, Time now);
std::optional<FromCoordinator> decode_from_coordinator(std::string_view bytes, Time now);

}  // namespace instep::cluster
