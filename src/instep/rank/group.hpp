// One process group as a rank sees it: where its calls are recorded, and how its CPU tensors travel.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "instep/collective/transport.hpp"
#include "instep/journal/journal.hpp"
#include "instep/journal/protocol.hpp"
#include "instep/rank/call_sites.hpp"

namespace instep::rank {

// Starts the text of every error that only echoes another rank's fault.
inline constexpr const char* kEchoPrefix = "instep: ";

struct Group {
  journal::Writer& writer;
  CallSites& sites;
  journal::GroupId id;
  journal::GroupId world;  // the id of its default group
  journal::Rank rank;
  std::vector<journal::Rank> members;  // as the user numbers them
  // The backend's timeout means "none" while it has this value, since the user did not choose it.
  std::chrono::milliseconds unchosen_timeout{};
  int ranks_per_host = 0;  // of its world; 0 where that is on one host
  bool on_gloo = false;    // for CPU tensors
  journal::Route route = journal::Route::stock;
  std::unique_ptr<collective::Transport> transport;  // among the members on this host
  // Held while a call is recorded and started, so that the journal has the order in which calls run.
  std::mutex order;

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] int host_of(journal::Rank place) const {
    return ranks_per_host == 0 ? 0 : members[place] / ranks_per_host;
  }
  // The places of the members on this host, and this rank's index among those.
  [[nodiscard]] std::vector<journal::Rank> local_members() const;
  [[nodiscard]] journal::Rank local_place() const;
  [[nodiscard]] bool spans_hosts() const { return local_members().size() != members.size(); }
  [[nodiscard]] bool ended_by_verdict() const { return writer.ended_world() == world; }
  // Adds the group and the thread.
  journal::Serial record(journal::Record record) const;
  // The text of the error for a call that failed on our transport.
  [[nodiscard]] std::string explain(const journal::Call& call, const collective::Failure& failure) const;
};

// As `Record::timeout_ms` holds it. The largest duration is no timeout.
std::uint32_t recorded_timeout(std::chrono::milliseconds timeout);

// Shows in the journal that this thread waits, from its first sleep until the end of the scope.
class Waiting final : public collective::SleepListener {
 public:
  Waiting(const Group& group, journal::Serial subject, std::chrono::milliseconds timeout,
          journal::Record::Kind kind = journal::Record::Kind::wait_began)
      : group_(group), subject_(subject), timeout_(timeout), kind_(kind) {}
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

  void before_sleep() override;

 private:
  const Group& group_;
  journal::Serial subject_;
  std::chrono::milliseconds timeout_;
  journal::Record::Kind kind_;
  bool recorded_ = false;
  std::optional<journal::Meter::Wait> timed_;
};

}  // namespace instep::rank
