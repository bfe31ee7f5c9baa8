// The Jobs of one attempt: which processes hold their state, and their hand-overs.
#pragma once

#include <span>

#include "instep/step/hand_over.hpp"
#include "instep/supervisor/process.hpp"
#include "instep/supervisor/vault.hpp"

namespace instep::supervisor {

class Jobs {
 public:
  using Processes = std::span<const std::shared_ptr<Process>>;

  explicit Jobs(Vault& vault) : vault_(vault) {}

  // These answer the requests of the same names.
  Circle join(const std::shared_ptr<Process>& process, const journal::JoinCircle& request);
  std::pair<journal::Reach, int> open(const Process& process, const journal::OpenJob& request);
  void deposit(const Process& process, journal::Deposit& request, os::Descriptor memory);
  journal::Offer::Answer offer(const Process& process, const journal::Offer& request, os::Time now);

  // Follows the holders' progress and their deaths.
  void tend(os::Time now);
  // These processes are told that their world has failed. Returns whether they have a Job.
  bool begin_hand_over(Processes processes, bool stalled, os::Time now);
  [[nodiscard]] bool hand_over_is_busy(os::Time now) const;

  // How long a step of these processes may show no progress, where a restart would lose nothing.
  [[nodiscard]] std::optional<os::Duration> step_timeout(Processes processes) const;
  // Where their state is saved and how to resume, if there is any to save.
  [[nodiscard]] std::string advice(Processes processes) const;

 private:
  struct Holders {
    step::HandOver hand_over;
    std::vector<std::shared_ptr<Process>> processes;
    std::string advice;
    std::optional<os::Time> stepped_at;
    std::optional<os::Duration> slowest_step;
    bool has_donors = true;  // not where the latest Job's state is sharded
  };

  [[nodiscard]] std::optional<Circle> circle_of(Processes processes) const;

  Vault& vault_;
  std::map<Circle, Holders> circles_;
  std::map<journal::GroupId, Circle> worlds_;
  Circle last_circle_ = 0;
};

}  // namespace instep::supervisor
