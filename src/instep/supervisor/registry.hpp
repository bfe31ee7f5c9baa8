// The processes that have connected and the worlds that they have made. It answers their requests.
#pragma once

#include <poll.h>

#include <set>

#include "instep/judge/lookout.hpp"
#include "instep/os/socket.hpp"
#include "instep/supervisor/events.hpp"
#include "instep/supervisor/jobs.hpp"
#include "instep/supervisor/placement.hpp"
#include "instep/supervisor/world.hpp"

namespace instep::supervisor {

class Registry {
 public:
  // `where` is null in a job on one host.
  Registry(const Settings& settings, const Placement* where, EventQueue& events, Vault& vault);

  [[nodiscard]] const std::string& socket_name() const { return socket_name_; }
  void add_launched(pid_t pid, std::optional<Rank> rank);

  // What the event loop must wake for. `serve` takes the same entries back, after poll.
  void watch(std::vector<pollfd>& descriptors) const;
  void serve(std::span<const pollfd> descriptors, os::Time now);
  // For a child of the supervisor, which has been waited for.
  void child_ended(pid_t pid, int wait_status, os::Time now);

  // It is made if no rank of this host has joined it yet.
  std::shared_ptr<World> shared_world(cluster::WorldKey key);

  const Placement* const placement;
  std::map<pid_t, std::shared_ptr<Process>> alive;
  std::vector<std::shared_ptr<Process>> launched;
  std::vector<std::shared_ptr<World>> worlds;  // the oldest first
  bool paused = false;                         // a rank has stopped so that a host can be taken in
  bool interrupted = false;                    // the ranks have been sent SIGINT
  Jobs jobs;
  std::vector<judge::Sighting> sightings;  // that the lookout has yet to get

 private:
  struct Reply {
    std::uint64_t value = 0;
    std::vector<int> descriptors;
    os::Descriptor memory;
  };

  void accept();
  bool joins_all_hosts(const Process& process, const journal::Join& join);
  void read_requests(const std::shared_ptr<Process>& process, os::Time now);
  void end(const std::shared_ptr<Process>& process, std::optional<int> wait_status, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Hello& hello, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Join& join, os::Time now);
  static Reply answer(const std::shared_ptr<Process>& process, journal::AskReuse& ask, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::NewGroup& request, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::AskRoute& ask, os::Time now) const;
  static Reply answer(const std::shared_ptr<Process>& process, journal::AskBoard& ask, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Note& note, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::JoinCircle& join, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::OpenJob& open, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Deposit& deposit, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Offer& offer, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Raised& raised, os::Time now);
  static Reply answer(const std::shared_ptr<Process>& process, journal::Returned& returned, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Held& held, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::Paused& pause, os::Time now);
  // In sightings.cpp.
  Reply answer(const std::shared_ptr<Process>& process, journal::Glimpse& glimpse, os::Time now);
  Reply answer(const std::shared_ptr<Process>& process, journal::RepeatedOrder& repeat, os::Time now);

  const Settings& settings_;
  EventQueue& events_;
  std::string socket_name_;
  os::Descriptor listener_;
  os::Descriptor doorbell_;
  os::Descriptor enclosed_;  // with the request that is being answered
  GroupId next_group_{1};
  std::set<std::pair<std::string, int>> used_places_;  // by worlds that were whole, with their sizes
  std::map<Rank, cluster::WorldKey> shared_worlds_joined_;
  os::Time memory_sampled_at_{};
};

}  // namespace instep::supervisor
