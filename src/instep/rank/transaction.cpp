#include "instep/rank/transaction.hpp"

#include "instep/rank/member.hpp"

namespace instep::rank {
namespace {

// How long a mismatch is left to the judge, whose verdict says more. It does not come under --observe.
constexpr std::chrono::seconds kVerdictPatience{3};
// How long a rank that has voted waits before it asks the other hosts for their calls, in case it lacks one.
constexpr std::chrono::milliseconds kTimeToVote{250};

// A world of one may have no guard, and then makes no calls.
class NoCalls final : public StepCalls {
  void drain(const Group& /*group*/, std::uintptr_t /*handle*/, const step::Drain& /*call*/) override {}
  void finish(bool /*messages_too*/) override {}
  void forget() override {}
} no_calls;

std::atomic<StepCalls*> step_calls = &no_calls;

struct OpenTransaction {
  std::atomic<bool> exists = false;  // spares calls outside steps the lock
  std::mutex mutex;
  std::weak_ptr<Transaction> transaction;
};

// Never destroyed, since the program's threads may make calls until the process is gone.
OpenTransaction& open_transaction() {
  static auto* open = new OpenTransaction;
  return *open;
}

// Pages name a group by its common id.
std::pair<std::shared_ptr<Group>, std::uintptr_t> find_group(journal::GroupId id) {
  Member* member = Member::current();
  return member == nullptr ? std::pair<std::shared_ptr<Group>, std::uintptr_t>()
                           : member->find_with_handle(member->own_id_of(id));
}

std::vector<journal::Rank> members_of(journal::GroupId id) {
  const auto group = find_group(id).first;
  return group ? group->members : std::vector<journal::Rank>{};
}

[[noreturn]] void throw_stuck(const step::Stuck& stuck) {
  const std::string text =
      std::string("the step failed and cannot be skipped, since ") +
      (stuck.by_recv_from_any_rank
           ? "it has a recv from any rank; name the source"
           : "one of its calls raised an error or has a form that cannot be drained, or it made too many");
  if (stuck.marked_here) {
    throw Refusal(text);
  }
  throw Echo(kEchoPrefix + text);
}

}  // namespace

Transaction::Transaction(std::shared_ptr<Team> team)
    : team_(std::move(team)),
      board_(team_->board()),
      commit_(board_, team_->rank(), members_of, team_->ranks_per_host()) {}

void Transaction::install(StepCalls& calls) { step_calls = &calls; }

std::shared_ptr<Transaction> Transaction::current() {
  OpenTransaction& open = open_transaction();
  // Relaxed: a thread that works for the step was woken by the one that began it.
  if (!open.exists.load(std::memory_order_relaxed)) {
    return nullptr;
  }
  const std::lock_guard lock(open.mutex);
  return open.transaction.lock();
}

std::string Transaction::lost_text() { return std::string(kEchoPrefix) + "the step is lost"; }

Admitted Transaction::admit(const Group& group, const journal::Record& record, bool in_backward,
                            const std::function<std::string()>& describe) {
  const journal::GroupId id =
      team_->courier() == nullptr ? group.id : Member::current()->common_id_of(group.id);
  std::unique_lock lock(mutex_);
  // Another thread's calls on a group of its own, such as a logger's, do not keep step with training.
  if (open_step_ == 0 || !(in_backward || journal::this_thread_id() == thread_ || commit_.has_called(id))) {
    return {};
  }
  if (commit_.decision() == step::Decision::committed) {
    lock.unlock();
    warn_of_late_call(group, record);
    return {};
  }
  journal::Record own = record;
  own.group = id;
  const step::Notice notice = step::notice_of(own, group.members, group.rank, in_backward);
  if (!commit_.announce(notice, describe())) {
    if (commit_.decision() != step::Decision::lost) {
      throw Refusal("a thread made a call in a step's group while the ranks were agreeing on that step");
    }
    throw Echo(lost_text());
  }
  const Admitted admitted{open_step_, notice.channel, commit_.last_in(notice.channel)};
  lock.unlock();
  const bool gated = notice.channel.kind == step::Channel::Kind::gated;
  show(gated);
  if (gated) {
    pass_gate(notice.channel);
  }
  return admitted;
}

void Transaction::show(bool asks) const {
  team_->ring();
  if (Courier* courier = team_->courier()) {
    courier->tell(asks);
  }
}

void Transaction::pass_gate(const step::Channel& channel) {
  using Gate = step::Commit::Gate;
  Gate gate = Gate::wait;
  team_->wait_until(
      [&] {
        const std::lock_guard lock(mutex_);
        return (gate = commit_.gate(channel)) != Gate::wait;
      },
      {}, os::kNever);
  if (gate != Gate::open) {
    throw Echo(lost_text());
  }
}

void Transaction::warn_of_late_call(const Group& group, const journal::Record& record) {
  Member* member = Member::current();
  if (group.rank == 0 && member != nullptr && !warned_.exchange(true)) {
    member->note({.event = "warning",
                  .text = "warning: a failure in this " + std::string(name_of(record.call.op)) +
                          " cannot be skipped, since it comes after the step's update. Move it out of the "
                          "block, or use job.step(undo=True)",
                  .site = record.site});
  }
}

void Transaction::spoil() {
  const std::lock_guard lock(mutex_);
  commit_.spoil();
  show();
}

bool Transaction::was_drained(const Admitted& call) {
  if (board_.decision(call.step) != step::Decision::lost) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  return open_step_ == call.step && commit_.was_drained(call.channel, call.place);
}

void Transaction::begin() {
  step_calls.load()->forget();
  if (Courier* courier = team_->courier()) {
    courier->begin(step_ + 1);
  }
  {
    const std::lock_guard lock(mutex_);
    commit_.begin();
    thread_ = journal::this_thread_id();
    open_step_ = ++step_;
  }
  OpenTransaction& open = open_transaction();
  const std::lock_guard lock(open.mutex);
  open.transaction = weak_from_this();
  open.exists.store(true, std::memory_order_relaxed);
}

void Transaction::leave() {
  open_step_ = 0;
  open_transaction().exists.store(false, std::memory_order_relaxed);
}

step::Advice Transaction::await_advice(bool accept_mismatch, os::Time deadline) {
  step::Advice advice;
  const auto ready = [&] {
    const std::lock_guard lock(mutex_);
    advice = commit_.advise();
    return !std::holds_alternative<step::Wait>(advice) &&
           (accept_mismatch || !std::holds_alternative<step::Mismatch>(advice));
  };
  if (!ready()) {
    team_->wait_until(ready, agreement_, deadline);
  }
  return advice;
}

step::Advice Transaction::await_decision() {
  if (team_->courier() != nullptr) {
    step::Advice advice = await_advice(true, os::after(kTimeToVote));
    if (!std::holds_alternative<step::Wait>(advice)) {
      return advice;
    }
    show(true);
  }
  return await_advice(true);
}

bool Transaction::lost() const {
  const step::Decision decision = board_.decision(step_);
  return decision == step::Decision::lost || decision == step::Decision::retracted;
}

void Transaction::look_ahead(bool promises, bool retracts, std::uint64_t history) {
  const std::lock_guard lock(mutex_);
  commit_.look_ahead(promises, retracts, history);
}

bool Transaction::all_promise() {
  const std::lock_guard lock(mutex_);
  return commit_.all_promise();
}

bool Transaction::agree(std::uint32_t updates, std::uint64_t optimizers, bool block_ended) {
  if (lost()) {
    return false;
  }
  step_calls.load()->finish(false);
  // A device's wait also ends when its backend is aborted.
  team_->throw_if_broken();
  agreement_ = team_->record_agreement();
  {
    const std::lock_guard lock(mutex_);
    commit_.vote(updates, optimizers, block_ended);
  }
  show();
  step::Advice advice = await_decision();
  if (const auto* mismatch = std::get_if<step::Mismatch>(&advice)) {
    show_mismatch(*mismatch);
    advice = await_advice(false, os::after(kVerdictPatience));
  }
  show();
  if (std::holds_alternative<step::Mismatch>(advice)) {
    throw Refusal(
        "the ranks made different calls in this step, or a send or recv in it has no partner in it");
  }
  return std::holds_alternative<step::Committed>(advice);
}

// Where a peer waits in a collective, the agreement is what this rank has in its place.
void Transaction::show_mismatch(const step::Mismatch& mismatch) const {
  if (mismatch.in_history) {
    throw Refusal(
        "the ranks' models may differ, since they did not end the last step alike. After the first update, "
        "every "
        "rank must make the same updates and run to the end of the block");
  }
  if (mismatch.in_optimizers) {
    throw Refusal(
        "the ranks update with different optimizers or learning rates in this step, so their models would "
        "differ. A schedule must not depend on a rank's own loss or len(loader); use job.metrics() and "
        "len(job.batches(loader))");
  }
  if (!mismatch.lacked || mismatch.lacked->kind == step::Channel::Kind::message) {
    return;
  }
  if (const auto group = find_group(mismatch.lacked->group).first) {
    group->record({.lane = mismatch.lacked->lane,
                   .call = {.op = journal::Op::job_step},
                   .site = group->sites.here().site});
  }
}

void Transaction::fail(bool own_fault) {
  std::unique_lock lock(mutex_);
  const bool sealed = commit_.sealed();
  commit_.fail(own_fault);
  lock.unlock();
  show();
  agreement_ = sealed ? agreement_ : team_->record_agreement();
}

step::Settled::Fault Transaction::settle() {
  leave();
  while (true) {
    const step::Advice advice = await_advice(true);
    if (const auto* settled = std::get_if<step::Settled>(&advice)) {
      step_calls.load()->finish(true);
      team_->throw_if_broken();
      return settled->fault;
    }
    if (const auto* stuck = std::get_if<step::Stuck>(&advice)) {
      throw_stuck(*stuck);
    }
    if (!std::holds_alternative<step::Drain>(advice)) {
      throw Refusal("the step failed and cannot be skipped, since this rank had already voted for it");
    }
    const auto& drain = std::get<step::Drain>(advice);
    const auto [group, handle] = find_group(drain.channel.group);
    if (!group) {
      throw Refusal("the step failed and cannot be skipped, since one of its groups was destroyed");
    }
    step_calls.load()->drain(*group, handle, drain);
  }
}

}  // namespace instep::rank
