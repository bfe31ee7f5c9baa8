// A host's end of its exchange with the coordinator: it applies, keeps in touch, and notices silence.
// It does no I/O, and reads no clock.
#pragma once

#include "instep/cluster/settings.hpp"

namespace instep::cluster {

class Delegate {
 public:
  // It knocks at once. `id` must be random, and new for each delegate.
  Delegate(const Settings& settings, HostId id, Time now);

  // Gives the messages that the supervisor must act on.
  std::optional<FromCoordinator> receive(std::string_view letter, Time now);
  void send(FromHost message, Time now);
  // Sends it if it has changed, or a beat is due.
  void show(const Pulse& pulse, Time now);
  std::vector<Dispatch> take_outbox() { return std::exchange(outbox_, {}); }

  [[nodiscard]] HostId id() const { return id_; }
  [[nodiscard]] bool is_admitted() const { return admitted_; }
  // For how long the coordinator has been silent, if that is too long.
  [[nodiscard]] std::optional<Duration> silence(Time now) const;
  // The only answer to the knock was signed under another token.
  [[nodiscard]] bool has_wrong_token(Time now) const;

  Wastebasket wastebasket;

 private:
  const Settings& settings_;
  HostId id_;
  std::uint64_t session_ = 0;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  bool admitted_ = false;
  bool has_job_ = false;
  std::optional<Pulse> pulse_;
  Time heard_at_;
  Time told_at_;
  std::optional<Time> wrongly_signed_at_;
  std::vector<Dispatch> outbox_;
};

}  // namespace instep::cluster
