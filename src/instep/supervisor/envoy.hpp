// This supervisor's contact with the other hosts: its link, its delegate, and on one host the store and the
// coordinator.
#pragma once

#include "instep/cluster/coordinator.hpp"
#include "instep/cluster/delegate.hpp"
#include "instep/supervisor/events.hpp"
#include "instep/supervisor/link.hpp"
#include "instep/supervisor/settings.hpp"

namespace instep::supervisor {

class Envoy {
 public:
  Envoy(const Settings& settings, EventQueue& events, cluster::Coordinator::Job job, os::Time now);
  Envoy(const Envoy&) = delete;
  Envoy& operator=(const Envoy&) = delete;
  ~Envoy();

  // The coordinator's messages for this host.
  std::vector<cluster::FromCoordinator> receive(os::Time now);
  void send(cluster::FromHost message, os::Time now) { delegate_->send(std::move(message), now); }
  void show(const cluster::Pulse& pulse, os::Time now) { delegate_->show(pulse, now); }
  // Once a turn, after all that was sent in it.
  void flush(os::Time now);

  [[nodiscard]] bool is_admitted() const { return delegate_->is_admitted(); }
  [[nodiscard]] bool has_wrong_token(os::Time now) const { return delegate_->has_wrong_token(now); }
  // An `absent` or `unreachable` verdict, without its ranks, if the coordinator is not to be had.
  [[nodiscard]] std::optional<judge::Verdict> find_trouble(const std::string& coordinator,
                                                           os::Time now) const;

  // Says farewell, and returns whether the others no longer need this process.
  bool leave(os::Time now);

  [[nodiscard]] pollfd interest() const { return link_->interest(); }
  [[nodiscard]] os::Time next_round() const { return coordinator_ ? coordinator_->next_round() : os::kNever; }
  [[nodiscard]] std::vector<pid_t> children() const { return {link_->pid(), store_}; }

 private:
  void knock(os::Time now);
  void log_dropped(cluster::Wastebasket& wastebasket, os::Time now);

  const Hosts& hosts_;
  EventQueue& events_;
  os::Time began_;
  os::Time knocked_at_;
  os::Time next_reminder_;
  pid_t store_ = 0;
  os::Descriptor store_handle_;
  std::optional<Link> link_;
  std::optional<cluster::Delegate> delegate_;
  std::optional<cluster::Coordinator> coordinator_;
  bool told_of_dropping_ = false;
  std::optional<os::Time> left_at_;
};

}  // namespace instep::supervisor
