// A world's ranks, as its Jobs see them: a group of their own for small talk, and the board for their steps.
// It lies in shared memory whatever the world's backend is, so it works while a device is busy or full.
// Across hosts each has its own, and couriers keep them alike.
#pragma once

#include <functional>
#include <stdexcept>

#include "instep/rank/courier.hpp"
#include "instep/rank/group.hpp"
#include "instep/step/board.hpp"
#include "instep/step/resume_point.hpp"

namespace instep::rank {

// The error for a fault that is another rank's.
class Echo : public std::runtime_error {
  using runtime_error::runtime_error;
};

// The program asks for what cannot be done right.
class Refusal : public std::runtime_error {
  using runtime_error::runtime_error;
};

class Team {
 public:
  // A world of one, which needs no supervisor.
  Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();
  Team(std::shared_ptr<Group> group, const os::Descriptor& segment, const os::Descriptor& board,
       std::unique_ptr<Wire> wire = nullptr);
  // Ends the connections to other hosts.
  void close();

  [[nodiscard]] journal::Rank rank() const { return group_ ? group_->rank : 0; }
  [[nodiscard]] int size() const { return group_ ? group_->size() : 1; }
  [[nodiscard]] step::Board board() const { return {board_.data(), size()}; }
  // 0 where the world is on one host.
  [[nodiscard]] int ranks_per_host() const { return courier_ ? group_->ranks_per_host : 0; }
  // Null there.
  [[nodiscard]] Courier* courier() const { return courier_.get(); }
  [[nodiscard]] bool pause_is_asked() const { return group_ && group_->writer.pause_is_asked(); }

  // Collectives, for one thread at a time. Each gives what every rank has passed.
  std::vector<std::vector<std::byte>> exchange(journal::Op op, collective::Input data);
  step::Plan meet(journal::Op op, const step::Standing& standing);
  // Across hosts. The data goes only to this rank's counterparts on the `receivers`. Gives what each of its
  // own has passed to it, by host.
  std::vector<std::string> pass(journal::Op op, std::string_view data, const std::vector<int>& receivers);
  // At a resume point for which all ranks have promised to go on. One that does costs no message and no wait.
  // Returns whether all object, and so can meet. If only some do, they must go on too.
  bool all_object(bool objects);

  // Shows the judge that this rank has sealed its step.
  [[nodiscard]] journal::Serial record_agreement() const;
  // Follows each change to the board.
  void ring() const;
  // False if the deadline passed first. Throws if a rank has gone, or the world has had a verdict.
  bool wait_until(const std::function<bool()>& ready, journal::Serial subject, os::Time deadline) const;
  void throw_if_broken() const;

 private:
  [[nodiscard]] journal::Serial record(journal::Op op, bool blocking) const;
  [[nodiscard]] journal::Rank first_local() const { return rank() - place_; }
  std::vector<Courier::Parcel> swap_parcels(journal::Op op, journal::Serial serial, std::string_view data,
                                            const std::optional<std::vector<int>>& receivers);
  std::vector<std::vector<std::byte>> collect(journal::Op op, journal::Serial serial, collective::Input data);
  // `op` is the one that waits.
  bool wait_in(journal::Op op, const std::function<bool()>& ready, journal::Serial subject,
               os::Time deadline) const;
  [[nodiscard]] collective::Cause trouble(journal::Op op) const;
  [[nodiscard]] collective::Cause in_world(collective::Cause cause) const;
  [[noreturn]] void fail_wait(journal::Op op, journal::Serial subject, collective::Cause cause) const;
  [[noreturn]] void throw_echo(journal::Op op, const collective::Failure& failure) const;

  std::shared_ptr<Group> group_;
  std::shared_ptr<const collective::Segment> segment_;
  os::Mapping board_;
  pid_t maker_ = 0;
  journal::Rank place_ = 0;  // on this host
  std::uint64_t promised_points_ = 0;
  std::unique_ptr<Courier> courier_;
};

// While it is set, this thread's calls run in a group of one.
void set_alone(bool alone);
// `in_backward` also counts autograd's threads, which work for the thread that is alone.
bool is_alone(bool in_backward = false);

}  // namespace instep::rank
