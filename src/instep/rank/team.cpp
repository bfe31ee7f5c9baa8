#include "instep/rank/team.hpp"

#include <cstring>

#include "instep/collective/moves.hpp"

namespace instep::rank {
namespace {

constexpr auto kEndless = std::chrono::milliseconds::max();

// Relaxed: autograd's queue orders it for that engine's threads.
std::atomic<bool> some_thread_is_alone = false;
thread_local bool this_thread_is_alone = false;

}  // namespace

Team::Team() : board_(os::create_shared_memory("instep-board", step::Board::bytes_for(1))) {}

Team::Team(std::shared_ptr<Group> group, const os::Descriptor& segment, const os::Descriptor& board)
    : group_(std::move(group)), segment_(std::make_shared<collective::Segment>(segment)), board_(board) {
  group_->transport = std::make_unique<collective::Transport>(segment_, group_->rank);
}

journal::Serial Team::record(journal::Op op, bool blocking) const {
  return group_->record({.blocking = blocking, .call = {.op = op}, .site = group_->sites.here().site});
}

journal::Serial Team::record_agreement() const {
  return group_ ? record(journal::Op::job_step, false) : journal::Serial{};
}

std::vector<std::vector<std::byte>> Team::exchange(journal::Op op, collective::Input data) {
  if (!group_) {
    return {{data.begin(), data.end()}};
  }
  collective::Transport& transport = *group_->transport;
  collective::Collect collect(transport.place(), data);
  const std::array<collective::Algorithm*, 1> steps{&collect};
  collective::Request request;
  request.call = {.op = op};
  request.steps = steps;
  const journal::Serial serial = record(op, true);
  transport.submit(request);
  {
    Waiting waiting(*group_, serial, kEndless);
    transport.wait(request, os::kNever, &waiting);
  }
  if (request.failure.cause) {
    group_->record(
        {.kind = journal::Record::Kind::wait_failed, .site = group_->sites.here().site, .subject = serial});
    throw_echo(op, request.failure);
  }
  return std::move(collect.results());
}

step::Plan Team::meet(journal::Op op, const step::Standing& standing) {
  std::vector<step::Standing> all;
  for (const std::vector<std::byte>& bytes : exchange(op, std::as_bytes(std::span(&standing, 1)))) {
    std::memcpy(&all.emplace_back(), bytes.data(), std::min(bytes.size(), sizeof(standing)));
  }
  return step::plan_for(all);
}

void Team::ring() const {
  if (segment_) {
    segment_->ring_all_but(journal::kAnyRank);
  }
}

collective::Cause Team::trouble() const {
  for (journal::Rank member = 0; member < size(); ++member) {
    if (segment_->departed(member)) {
      return member == rank() ? collective::Cause{collective::Reason::closed}
                              : segment_->departure_of(member);
    }
  }
  return segment_->broken();
}

bool Team::wait_until(const std::function<bool()>& ready, journal::Serial subject, os::Time deadline) const {
  if (!group_) {
    return ready();
  }
  for (os::Spinner spinner; spinner.spin();) {
    if (ready()) {
      return true;
    }
  }
  Waiting waiting(*group_, subject, kEndless);
  os::Bell& bell = segment_->bell(rank());
  while (true) {
    const os::Bell::Ticket ticket = bell.arm();
    // It is read first, since a rank may do its part and leave at once.
    const collective::Cause cause = trouble();
    if (ready()) {
      return true;
    }
    if (cause) {
      group_->record({.kind = journal::Record::Kind::wait_failed,
                      .site = group_->sites.here().site,
                      .subject = subject});
      throw_echo(journal::Op::job_step, {cause});
    }
    if (os::Clock::now() >= deadline) {
      return false;
    }
    waiting.before_sleep();
    bell.sleep(ticket, deadline);
  }
}

void Team::throw_if_broken() const {
  if (const collective::Cause cause = segment_ ? trouble() : collective::Cause{}) {
    throw_echo(journal::Op::job_step, {cause});
  }
}

void Team::throw_echo(journal::Op op, const collective::Failure& failure) const {
  const std::string text = group_->explain({.op = op}, failure);
  if (failure.cause.reason == collective::Reason::closed) {
    throw Refusal("this Job's process group was destroyed; make a new Job for a new group");
  }
  throw Echo(text);
}

void set_alone(bool alone) {
  this_thread_is_alone = alone;
  some_thread_is_alone.store(alone, std::memory_order_relaxed);
}

bool is_alone(bool in_backward) {
  return some_thread_is_alone.load(std::memory_order_relaxed) && (in_backward || this_thread_is_alone);
}

}  // namespace instep::rank
