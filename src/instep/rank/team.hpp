// A world's ranks, as its Jobs see them: a group of their own for small talk, and the board for their steps.
// It lies in shared memory whatever the world's backend is, so it works while a device is busy or full.
#pragma once

#include <functional>
#include <stdexcept>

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
  Team(std::shared_ptr<Group> group, const os::Descriptor& segment, const os::Descriptor& board);

  [[nodiscard]] journal::Rank rank() const { return group_ ? group_->rank : 0; }
  [[nodiscard]] int size() const { return group_ ? group_->size() : 1; }
  [[nodiscard]] step::Board board() const { return {board_.data(), size()}; }

  // Collectives, for one thread at a time. Each gives what every rank has passed.
  std::vector<std::vector<std::byte>> exchange(journal::Op op, collective::Input data);
  step::Plan meet(journal::Op op, const step::Standing& standing);

  // Shows the judge that this rank has sealed its step.
  [[nodiscard]] journal::Serial record_agreement() const;
  // Follows each change to the board.
  void ring() const;
  // False if the deadline passed first. Throws if a rank has gone, or the world has had a verdict.
  bool wait_until(const std::function<bool()>& ready, journal::Serial subject, os::Time deadline) const;
  void throw_if_broken() const;

 private:
  [[nodiscard]] journal::Serial record(journal::Op op, bool blocking) const;
  [[nodiscard]] collective::Cause trouble() const;
  [[noreturn]] void throw_echo(journal::Op op, const collective::Failure& failure) const;

  std::shared_ptr<Group> group_;
  std::shared_ptr<const collective::Segment> segment_;
  os::Mapping board_;
};

// While it is set, this thread's calls run in a group of one.
void set_alone(bool alone);
// `in_backward` also counts autograd's threads, which work for the thread that is alone.
bool is_alone(bool in_backward = false);

}  // namespace instep::rank
