// The hosts that the coordinator knows: its letters to and from them, and which of them it would seat.
#pragma once

#include <unordered_map>

#include "instep/cluster/settings.hpp"

namespace instep::cluster {

struct Host {
  enum class State : std::uint8_t { knocking, present, lost, gone };

  HostId id = 0;
  State state = State::knocking;
  std::string name;
  std::optional<int> node_rank;
  Pulse pulse;
  std::optional<int> place;  // in the latest generation, unless it has been lost since
  Generation last_plan = 0;
  std::uint64_t last_number = 0;
  Time heard_at;
  Time told_at;
  bool told_to_wait = false;
  bool silence_noticed = false;
};

class Roster {
 public:
  // `own` is the host that the coordinator runs on.
  Roster(const Settings& settings, HostId own, std::uint64_t session)
      : settings_(settings), own_(own), session_(session) {}

  // Answers knocks itself, and drops what has a flaw.
  std::optional<std::pair<Host*, FromHost>> receive(std::string_view letter, Time now);
  void send(Host& host, const FromCoordinator& message, Time now);
  void send(const std::vector<Host*>& hosts, const FromCoordinator& message, Time now);
  void send_to_all(const FromCoordinator& message, Time now);
  // Returns how the host differs from the job, and nothing if it has been admitted.
  std::string admit(Host& host, Apply application);

  // Those who have been admitted, in the order of their coming.
  [[nodiscard]] const std::vector<Host*>& admitted() const { return admitted_; }
  void remove(Host& host);
  // The hosts of a next generation, by place. Each keeps its place where it can.
  [[nodiscard]] std::vector<Host*> seating(int most, Time now) const;

  std::vector<Dispatch> outbox;
  Wastebasket wastebasket;

 private:
  void post(HostId to, std::string_view body);
  void answer_stranger(const Opened& opened, Time now);

  const Settings& settings_;
  HostId own_;
  std::uint64_t session_;
  std::uint64_t last_number_ = 0;
  std::unordered_map<HostId, Host> hosts_;  // also those that have gone, whose letters could be replayed
  std::vector<Host*> admitted_;
  Time strangers_answered_until_{};
};

// Such as "a", "a and b" or "a, b, c, d, e, f and 9 more".
std::string name_hosts(const std::vector<Host*>& hosts);

}  // namespace instep::cluster
