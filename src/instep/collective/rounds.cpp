#include "instep/collective/rounds.hpp"

#include <new>

namespace instep::collective {

bool Rounds::advance(RequestQueue& ended) {
  if (queue_.empty()) {
    return false;
  }
  Request& request = queue_.front();
  if (!failed_ && staged_ == 0) {
    failed_ = segment_.broken();
  }
  if (!failed_ && request.steps.empty()) {
    ended.push(*queue_.pop());
  } else if (!failed_) {
    const bool ready = staged_ != 0 || prepare(request);
    const bool staged = ready && stage(request);
    if ((ready && consume(request, ended)) || staged) {
      deadline_ = os::kNever;
    } else if (!failed_) {
      check_peers();
      if (!failed_) {
        return false;
      }
    }
  }
  if (failed_) {
    fail_all(failed_, ended);
  }
  return true;
}

bool Rounds::prepare(Request& request) {
  try {
    const Readiness readiness = request.steps[step_]->prepare();
    failed_ = readiness.failure;
    return readiness.ready;
  } catch (const std::bad_alloc&) {
    failed_ = {Reason::no_memory, rank_};
    return false;
  }
}

bool Rounds::stage(Request& request) {
  Algorithm& algorithm = *request.steps[step_];
  if (staged_ == 0) {
    rounds_ = static_cast<std::uint32_t>(std::max<std::size_t>(1, algorithm.rounds()));
  }
  const std::uint32_t before = staged_;
  for (; staged_ < rounds_ && staged_ <= consumed_ + kLead; ++staged_) {
    const Round round{segment_, first_round_ + staged_, staged_};
    algorithm.stage(round);
    Slot& slot = round.slot(rank_);
    if (staged_ == 0) {
      slot.rounds = rounds_;
      slot.call = request.call;
    }
    // Release: publishes the slot, and says that this rank has finished reading older ones.
    slot.stamp.store(round.number + 1, std::memory_order_release);
  }
  if (staged_ != before) {
    // Taking the next line back now, while no peer polls it, leaves one transfer between cores for its round.
    os::prefetch_for_writing(&segment_.slot(rank_, first_round_ + staged_ + 1));
    segment_.ring_all_but(rank_);
  }
  return staged_ != before;
}

bool Rounds::published(Rank rank) const {
  const std::uint32_t round = first_round_ + consumed_;
  // Acquire: pairs with the store in `stage`.
  return rank == rank_ || segment_.slot(rank, round).stamp.load(std::memory_order_acquire) == round + 1;
}

bool Rounds::all_published(const Request& request) {
  for (; arrived_ < segment_.ranks() && published(arrived_); ++arrived_) {
    if (consumed_ == 0 && arrived_ != rank_) {
      const Slot& slot = segment_.slot(arrived_, first_round_);
      if (slot.call != request.call && compare(slot.call, request.call) == journal::Agreement::mismatch) {
        failed_ = {Reason::mismatch, arrived_};
        return false;
      }
      rounds_ = std::max(rounds_, slot.rounds);
      balance_ += slot.call.parts;
    }
  }
  if (arrived_ < segment_.ranks()) {
    return false;
  }
  if (consumed_ == 0 && request.call.op == journal::Op::all_to_all && balance_ + request.call.parts != 0) {
    failed_ = {Reason::mismatch, journal::kAnyRank};
  }
  return !failed_;
}

bool Rounds::consume(Request& request, RequestQueue& ended) {
  if (!all_published(request)) {
    return false;
  }
  // A peer may have asked for more rounds than were staged, and `consume` must not run ahead of `stage`.
  if (consumed_ == 0) {
    stage(request);
  }
  try {
    request.steps[step_]->consume({segment_, first_round_ + consumed_, consumed_});
  } catch (const std::bad_alloc&) {
    failed_ = {Reason::no_memory, rank_};
    return false;
  }
  arrived_ = 0;
  if (++consumed_ == rounds_) {
    first_round_ += rounds_;
    staged_ = consumed_ = 0;
    balance_ = 0;
    if (++step_ == request.steps.size()) {
      step_ = 0;
      ended.push(*queue_.pop());
    }
  }
  return true;
}

// Each flag is read before the stamps, since a rank may publish its last round and leave at once.
void Rounds::check_peers() {
  const Cause broken = segment_.broken();
  for (Rank rank = arrived_; rank < segment_.ranks() && !failed_; ++rank) {
    const Cause cause = segment_.departed(rank) ? segment_.departure_of(rank) : broken;
    if (cause && !published(rank)) {
      failed_ = cause;
    }
  }
}

os::Time Rounds::keep_time() {
  if (queue_.empty()) {
    return os::kNever;
  }
  if (deadline_ == os::kNever) {
    deadline_ = os::after(queue_.front().timeout);
  } else if (os::Clock::now() >= deadline_) {
    failed_ = {Reason::timed_out, rank_};
  }
  return deadline_;
}

void Rounds::fail_all(Cause cause, RequestQueue& ended) {
  failed_ = cause;
  std::vector<Rank> missing;
  for (Rank rank = 0; rank < segment_.ranks() && staged_ != 0; ++rank) {
    if (!published(rank)) {
      missing.push_back(rank);
    }
  }
  // The peers see a departure for themselves, and may go on sending to each other.
  if (cause.reason != Reason::departed && cause.reason != Reason::closed) {
    segment_.break_group(cause);
  }
  while (Request* request = queue_.pop()) {
    request->failure = {cause, missing};
    ended.push(*request);
  }
  deadline_ = os::kNever;
}

}  // namespace instep::collective
