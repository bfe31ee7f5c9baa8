#include "instep/rank/team.hpp"

#include <unistd.h>

#include <cstring>
#include <tuple>

#include "instep/collective/moves.hpp"
#include "instep/step/packing.hpp"

namespace instep::rank {
namespace {

constexpr auto kEndless = std::chrono::milliseconds::max();
// A rank may have heard a step's decision and left, while this host still waits for a third one's vote.
constexpr std::chrono::seconds kTimeInFlight{5};

std::string_view text_of(collective::Input bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Relaxed: autograd's queue orders it for that engine's threads.
std::atomic<bool> some_thread_is_alone = false;
thread_local bool this_thread_is_alone = false;

}  // namespace

Team::Team() : board_(os::create_shared_memory("instep-board", step::Board::bytes_for(1))) {}

Team::Team(std::shared_ptr<Group> group, const os::Descriptor& segment, const os::Descriptor& board,
           std::unique_ptr<Wire> wire)
    : group_(std::move(group)),
      segment_(std::make_shared<collective::Segment>(segment)),
      board_(board),
      maker_(getpid()),
      place_(group_->local_place()) {
  group_->transport = std::make_unique<collective::Transport>(segment_, place_);
  if (wire) {
    courier_ = std::make_unique<Courier>(std::move(wire), this->board(), rank(), group_->ranks_per_host,
                                         [this] { ring(); });
  }
}

Team::~Team() {
  // A forked child has none of the courier's threads, and shares its connections.
  if (getpid() != maker_) {
    std::ignore = courier_.release();
  }
}

void Team::close() {
  if (courier_) {
    courier_->close(!group_->ended_by_verdict());
  }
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
  const journal::Serial serial = record(op, true);
  if (!courier_) {
    return collect(op, serial, data);
  }
  std::vector<Courier::Parcel> parcels = swap_parcels(op, serial, text_of(data), std::nullopt);
  std::string bundle;
  for (int host = 0; host < std::ssize(parcels); ++host) {
    step::pack_string(bundle, host == group_->host_of(rank()) ? text_of(data) : parcels[host].data);
  }
  parcels.clear();
  std::vector<std::vector<std::byte>> all(size());
  journal::Rank place = 0;
  for (const std::vector<std::byte>& bytes : collect(op, serial, std::as_bytes(std::span(bundle)))) {
    step::Unpacker unpacker(text_of(bytes));
    for (journal::Rank other = place++; other < size(); other += ranks_per_host()) {
      const collective::Input its = std::as_bytes(std::span(unpacker.take_string()));
      all[other].assign(its.begin(), its.end());
    }
  }
  return all;
}

std::vector<std::vector<std::byte>> Team::collect(journal::Op op, journal::Serial serial,
                                                  collective::Input data) {
  collective::Transport& transport = *group_->transport;
  collective::Collect algorithm(transport.place(), data);
  const std::array<collective::Algorithm*, 1> steps{&algorithm};
  collective::Request request;
  request.call = {.op = op};
  request.steps = steps;
  transport.submit(request);
  {
    Waiting waiting(*group_, serial, kEndless);
    transport.wait(request, os::kNever, &waiting);
  }
  if (request.failure.cause) {
    fail_wait(op, serial, in_world(request.failure.cause));
  }
  return std::move(algorithm.results());
}

std::vector<Courier::Parcel> Team::swap_parcels(journal::Op op, journal::Serial serial, std::string_view data,
                                                const std::optional<std::vector<int>>& receivers) {
  courier_->send_parcel(op, data, receivers);
  std::optional<std::vector<Courier::Parcel>> parcels;
  wait_in(
      op, [&] { return (parcels = courier_->take_parcels()).has_value(); }, serial, os::kNever);
  std::vector<Courier::Parcel> all = std::move(parcels).value_or(std::vector<Courier::Parcel>{});
  for (int host = 0; host < std::ssize(all); ++host) {
    if (host != group_->host_of(rank()) && all[host].op != op) {
      segment_->break_group({collective::Reason::mismatch, journal::kAnyRank});
      fail_wait(op, serial, {collective::Reason::mismatch, host * ranks_per_host() + place_});
    }
  }
  return all;
}

std::vector<std::string> Team::pass(journal::Op op, std::string_view data,
                                    const std::vector<int>& receivers) {
  std::vector<std::string> all;
  for (Courier::Parcel& parcel : swap_parcels(op, record(op, true), data, receivers)) {
    all.push_back(std::move(parcel.data));
  }
  return all;
}

bool Team::all_object(bool objects) {
  // The judge still sees every rank come to the point.
  const journal::Serial serial = record(journal::Op::job_batch, false);
  const std::uint64_t point = ++promised_points_;
  board().take_stance(rank(), {point, objects});
  courier_->tell();
  ring();
  std::optional<bool> all;
  if (objects) {
    wait_until([&] { return (all = board().all_object(point)).has_value(); }, serial, os::kNever);
  }
  return all.value_or(false);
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

collective::Cause Team::in_world(collective::Cause cause) const {
  return {cause.reason, cause.rank == journal::kAnyRank ? cause.rank : first_local() + cause.rank};
}

collective::Cause Team::trouble(journal::Op op) const {
  for (journal::Rank place = 0; place < segment_->ranks(); ++place) {
    if (segment_->departed(place)) {
      return place == place_ ? collective::Cause{collective::Reason::closed}
                             : in_world(segment_->departure_of(place));
    }
  }
  if (const collective::Cause cause = segment_->broken(); cause || !courier_) {
    return in_world(cause);
  }
  const auto gone = op == journal::Op::job_step ? courier_->gone_before(os::Clock::now() - kTimeInFlight)
                                                : courier_->gone_without_parcel();
  return gone ? collective::Cause{collective::Reason::departed, *gone} : collective::Cause{};
}

void Team::fail_wait(journal::Op op, journal::Serial subject, collective::Cause cause) const {
  group_->record(
      {.kind = journal::Record::Kind::wait_failed, .site = group_->sites.here().site, .subject = subject});
  throw_echo(op, {cause});
}

bool Team::wait_until(const std::function<bool()>& ready, journal::Serial subject, os::Time deadline) const {
  return wait_in(journal::Op::job_step, ready, subject, deadline);
}

bool Team::wait_in(journal::Op op, const std::function<bool()>& ready, journal::Serial subject,
                   os::Time deadline) const {
  if (!group_) {
    return ready();
  }
  for (os::Spinner spinner; spinner.spin();) {
    if (ready()) {
      return true;
    }
  }
  Waiting waiting(*group_, subject, kEndless);
  os::Bell& bell = segment_->bell(place_);
  while (true) {
    const os::Bell::Ticket ticket = bell.arm();
    // It is read first, since a rank may do its part and leave at once.
    const collective::Cause cause = trouble(op);
    if (ready()) {
      return true;
    }
    if (cause) {
      fail_wait(op, subject, cause);
    }
    if (os::Clock::now() >= deadline) {
      return false;
    }
    waiting.before_sleep();
    bell.sleep(ticket, courier_ ? std::min(deadline, os::after(kTimeInFlight)) : deadline);
  }
}

void Team::throw_if_broken() const {
  if (const collective::Cause cause = segment_ ? trouble(journal::Op::job_step) : collective::Cause{}) {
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
