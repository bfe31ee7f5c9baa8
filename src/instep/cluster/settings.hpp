// What a host is told of its job's hosts, by its own user.
#pragma once

#include "instep/cluster/envelope.hpp"
#include "instep/cluster/messages.hpp"

namespace instep::cluster {

inline constexpr std::string_view kHintForSilence =
    "A host that is down, frozen or cut off falls silent. --host-timeout sets how long to wait for one.";

struct Settings {
  std::string name;
  std::optional<int> node_rank;
  int min_hosts = 1;
  int max_hosts = 1;
  bool coordinates = false;
  std::string address;  // of the store, for messages
  Sign sign;
  Terms terms;
  std::string run_id;
  Duration join_timeout{};
  Duration last_call{};  // how long to wait for more hosts, once there are enough
  std::optional<Duration> host_timeout;

  [[nodiscard]] bool elastic() const { return min_hosts != max_hosts; }
  // A Job loses nothing by a restart, so it need not be so patient.
  [[nodiscard]] Duration timeout(bool has_job) const {
    return host_timeout.value_or(std::chrono::seconds(has_job ? 10 : 60));
  }
  // The longest that either side stays silent.
  [[nodiscard]] Duration beat() const {
    return std::min<Duration>(std::chrono::seconds(1), timeout(true) / 8);
  }
};

}  // namespace instep::cluster
