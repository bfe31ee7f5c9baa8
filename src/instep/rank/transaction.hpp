// Carries a rank's steps through the commit protocol: it does the waiting and the draining that it advises.
#pragma once

#include "instep/rank/team.hpp"
#include "instep/step/commit.hpp"

namespace instep::rank {

// What only the guard can do with the calls of a step.
class StepCalls {
 public:
  // Starts the call with zeros. The descriptions are those that `admit` was given.
  virtual void drain(const Group& group, std::uintptr_t handle, const step::Drain& call) = 0;
  // Waits until the step's collectives, or all its calls, have finished, on the device too.
  virtual void finish(bool messages_too) = 0;
  virtual void forget() = 0;

 protected:
  ~StepCalls() = default;
};

// A call that is part of a step.
struct Admitted {
  step::Number step = 0;  // 0 for one that is not
  step::Channel channel;
  std::size_t place = 0;
};

class Transaction : public std::enable_shared_from_this<Transaction> {
 public:
  explicit Transaction(std::shared_ptr<Team> team);

  // For the guard, from any thread.

  static void install(StepCalls& calls);
  // Null outside a step.
  static std::shared_ptr<Transaction> current();
  // Throws an echo if the step is lost.
  Admitted admit(const Group& group, const journal::Record& record, bool in_backward,
                 const std::function<std::string()>& describe);
  // An admitted call has thrown, so nobody can tell whether it was made.
  void spoil();
  // For a call that has finished.
  [[nodiscard]] bool was_drained(const Admitted& call);
  static std::string lost_text();

  // For the thread that runs the step.

  void begin();
  // Across hosts, before `agree`. See `step::Vote`.
  void look_ahead(bool promises, bool retracts, std::uint64_t history);
  // For the step that has just been committed.
  [[nodiscard]] bool all_promise();
  // Returns whether the step is committed. If it is not, `fail` and `settle` follow.
  bool agree(std::uint32_t updates, std::uint64_t optimizers, bool block_ended);
  [[nodiscard]] bool lost() const;
  void fail(bool own_fault);
  // Drains the lost step. When it returns, every rank has left the step, and this rank's calls have finished.
  step::Settled::Fault settle();
  // Later calls are no part of the step. It may still be failed and settled.
  void leave();

 private:
  // Follows each change to this rank's page. See `step::Herald` for `asks`.
  void show(bool asks = false) const;
  step::Advice await_decision();
  step::Advice await_advice(bool accept_mismatch, os::Time deadline = os::kNever);
  void pass_gate(const step::Channel& channel);
  void show_mismatch(const step::Mismatch& mismatch) const;
  void warn_of_late_call(const Group& group, const journal::Record& record);

  std::shared_ptr<Team> team_;
  step::Board board_;
  step::Number step_ = 0;
  journal::Serial agreement_{};
  std::atomic<step::Number> open_step_ = 0;
  std::atomic<bool> warned_ = false;

  std::mutex mutex_;  // for the two below
  step::Commit commit_;
  std::int32_t thread_ = 0;
};

}  // namespace instep::rank
