#include "instep/rank/member.hpp"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "instep/os/process.hpp"
#include "instep/rank/crash.hpp"

namespace instep::rank {
namespace {

using journal::Rank;
using Kind = journal::Record::Kind;

// Acquire and release: other threads must see the member fully built.
std::atomic<Member*> the_member = nullptr;

void keep_end(std::string& text, std::size_t bytes) {
  text.erase(0, text.size() - std::min(text.size(), bytes));
}

}  // namespace

Member* Member::current() { return the_member.load(std::memory_order_acquire); }

Member& Member::connect(const std::string& socket_name, journal::Interpreter interpreter,
                        CallSites::ThreadState thread_state) {
  if (Member* member = current()) {
    return *member;
  }
  os::Descriptor socket = os::connect_to(socket_name);
  Reply welcome = ask(socket, journal::Hello{journal::Layout::kVersion, interpreter});
  if (welcome.descriptors.size() != 2) {
    throw std::runtime_error("the supervisor sent no journal; is this process out of file descriptors?");
  }
  // Never freed: the program's threads may use it until the process is gone.
  auto* member = new Member(std::move(socket), std::move(welcome), std::move(interpreter), thread_state);
  the_member.store(member, std::memory_order_release);
  report_crashes_to(&member->writer_);

  // The child has none of the transports' threads, and their locks may be held, so it only lets go.
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    if (Member* inherited = the_member.exchange(nullptr)) {
      report_crashes_to(nullptr);
      inherited->socket_.close();
      inherited->writer_.drop_descriptors();
    }
  });
  return *member;
}

Member::Member(os::Descriptor socket, Reply welcome, journal::Interpreter interpreter,
               CallSites::ThreadState thread_state)
    : socket_(std::move(socket)),
      interpreter_(std::move(interpreter)),
      writer_(welcome.descriptors[0], std::move(welcome.descriptors[1])),
      sites_(interpreter_, thread_state, writer_) {}

Member::Reply Member::ask(const os::Descriptor& socket, journal::Request request,
                          std::span<const int> descriptors) {
  if (os::send_packet(socket, encode(std::move(request)), descriptors)) {
    if (auto packet = os::receive_packet(socket)) {
      if (const auto value = journal::decode_reply(packet->bytes)) {
        return {*value, std::move(packet->descriptors)};
      }
    }
  }
  throw std::runtime_error("instep's supervisor has gone, or is of another version");
}

Member::Reply Member::ask(journal::Request request, std::span<const int> descriptors) {
  const std::lock_guard lock(socket_mutex_);
  return ask(socket_, std::move(request), descriptors);
}

Member::GroupId Member::begin_world(const std::string& meeting_place, Rank rank, int size, Timeout timeout,
                                    bool chosen) {
  if (rank < 0 || rank >= size || size > journal::kMaxWorldSize) {
    return GroupId::none;
  }
  rank_ = rank;
  std::vector<Rank> members(size);
  std::iota(members.begin(), members.end(), 0);
  joined_ = std::bit_cast<journal::Join::Answer>(
      ask(journal::Join{meeting_place, rank, size, chosen ? 0 : timeout.count()}).value);
  world_ = joined_.world;
  made_alike_.clear();
  return begin(world_, "", journal::Op::init_process_group, std::move(members), timeout, chosen);
}

Member::GroupId Member::begin_group(const std::string& name, std::vector<Rank> members, Timeout timeout,
                                    bool chosen) {
  const auto id =
      static_cast<GroupId>(ask(journal::NewGroup{name, members, chosen ? 0 : timeout.count()}).value);
  return begin(id, name, journal::Op::new_group, std::move(members), timeout, chosen);
}

Member::GroupId Member::begin(GroupId id, const std::string& name, journal::Op op, std::vector<Rank> members,
                              Timeout timeout, bool chosen) {
  if (id == GroupId::none) {
    return id;
  }
  const auto place = static_cast<Rank>(std::ranges::find(members, rank_) - members.begin());
  const std::shared_ptr<Group> group(new Group{writer_, sites_, id, world_, place, std::move(members),
                                               chosen ? Timeout::min() : timeout, joined_.ranks_per_host});
  const journal::Site site = sites_.here().site;
  const journal::Serial call =
      group->record({.lane = journal::Lane::setup, .call = {.op = op}, .site = site});
  group->record({.kind = Kind::wait_began,
                 .site = site,
                 .subject = call,
                 .timeout_ms = recorded_timeout(chosen ? timeout : Timeout::max())});
  const std::lock_guard lock(groups_mutex_);
  groups_[id] = {group, call, id};
  if (joined_.ranks_per_host != 0) {
    const std::uint64_t identity = std::accumulate(
        group->members.begin(), group->members.end(),
        std::accumulate(name.begin(), name.end(), std::uint64_t{name.size()}, journal::digest),
        journal::digest);
    groups_[id].common_id = static_cast<GroupId>(journal::digest(identity, made_alike_[identity]++));
  }
  return id;
}

journal::AskReuse::Answer Member::ask_reuse() {
  return static_cast<journal::AskReuse::Answer>(ask(journal::AskReuse{world_}).value);
}

bool Member::attach(GroupId id, std::uintptr_t handle, bool on_gloo, Timeout lifted) {
  std::unique_lock lock(groups_mutex_);
  const std::shared_ptr<Group> group = groups_.at(id).group;
  lock.unlock();
  group->on_gloo = on_gloo;
  if (on_gloo) {
    const Reply reply = ask(journal::AskRoute{id});
    group->route = static_cast<journal::Route>(reply.value);
    if (group->route == journal::Route::shared_memory || group->route == journal::Route::two_levels) {
      if (reply.descriptors.empty()) {
        throw std::runtime_error(
            "no shared memory came for the group; is this process out of file descriptors?");
      }
      group->transport = std::make_unique<collective::Transport>(reply.descriptors[0], group->local_place());
    }
  }
  // With two levels, the wait goes on until the guard has its bridge.
  if (group->route != journal::Route::two_levels) {
    group->record({.kind = Kind::wait_ended});
  }
  if (group->route != journal::Route::stock) {
    group->unchosen_timeout = lifted;
  }
  lock.lock();
  groups_.at(id).handle = handle;
  attached_[handle] = group;
  return group->route != journal::Route::stock;
}

Member::Entry Member::take(GroupId id) {
  const std::lock_guard lock(groups_mutex_);
  auto entry = groups_.extract(id);
  if (!entry) {
    return {};
  }
  attached_.erase(entry.mapped().handle);
  return std::move(entry.mapped());
}

void Member::abandon(GroupId id, bool timed_out) {
  const Entry entry = take(id);
  if (const auto& group = entry.group) {
    if (timed_out) {
      group->record({.kind = Kind::timed_out, .subject = entry.made});
    }
    group->record({.kind = Kind::wait_ended});
    group->record({.kind = Kind::closed, .unwinding = true, .site = sites_.here().site});
  }
}

void Member::close(GroupId id, bool drain, bool unwinding) {
  if (id == world_ && team_ != GroupId::none) {
    close(team_, drain, unwinding);
  }
  if (id == team_) {
    team_ = GroupId::none;
    if (const auto team = open_team_.lock()) {
      team->close();
    }
  }
  const auto group = take(id).group;
  if (!group) {
    return;
  }
  collective::Transport* transport = group->transport.get();
  const bool exiting = exiting_thread_ != 0;
  const bool from_callback = transport != nullptr && os::is_background_thread();
  if (transport != nullptr && drain && !unwinding) {
    // Gloo too finishes what was started and never waited for.
    Waiting waiting(*group, {}, Timeout::max(), Kind::drain_began);
    transport->drain(&waiting);
  }
  group->record({.kind = Kind::closed,
                 .unwinding = unwinding,
                 .at_exit = exiting,
                 .site = exiting ? exit_site_ : sites_.here().site});
  if (from_callback) {
    const std::lock_guard lock(groups_mutex_);
    closed_late_.push_back(group);
  } else if (transport != nullptr) {
    transport->close();
  }
}

std::shared_ptr<Group> Member::find(std::uintptr_t handle) {
  const std::lock_guard lock(groups_mutex_);
  const auto found = attached_.find(handle);
  return found == attached_.end() ? nullptr : found->second;
}

std::pair<std::shared_ptr<Group>, std::uintptr_t> Member::find_with_handle(GroupId id) {
  const std::lock_guard lock(groups_mutex_);
  const auto found = groups_.find(id);
  if (found == groups_.end()) {
    return {};
  }
  return {found->second.group, found->second.handle};
}

void Member::interrupt_on_verdict(const Group& group, std::function<void()> interrupt) {
  const std::lock_guard lock(groups_mutex_);
  if (const auto entry = groups_.find(group.id); entry != groups_.end() && !entry->second.interrupt) {
    entry->second.interrupt = std::move(interrupt);
    std::call_once(interrupter_started_,
                   [&] { std::thread([this] { interrupt_after_verdicts(); }).detach(); });
  }
}

void Member::interrupt_after_verdicts() {
  os::become_background_thread();
  for (GroupId ended = GroupId::none;;) {
    ended = writer_.await_verdict(ended);
    // The lock keeps the program from freeing a backend meanwhile.
    const std::lock_guard lock(groups_mutex_);
    for (const auto& [id, entry] : groups_) {
      if (entry.group->world == ended && entry.interrupt) {
        entry.interrupt();
      }
    }
  }
}

bool Member::report(journal::Raised raised, const std::vector<journal::Frame>& stack) {
  if (const journal::Frame* frame = interpreter_.users_frame(stack)) {
    raised.file = frame->file;
    raised.line = frame->line;
  }
  constexpr std::size_t kShort = 4096;
  for (std::string* text : {&raised.type, &raised.message, &raised.hint, &raised.file}) {
    text->resize(std::min(text->size(), kShort));
  }
  keep_end(raised.traceback, os::kMaxPacketBytes - 5 * kShort);
  return ask(std::move(raised)).value != 0;
}

void Member::stay_if_exiting() {
  const std::int32_t exiting = current() == nullptr ? 0 : current()->exiting_thread_.load();
  while (exiting != 0 && exiting != journal::this_thread_id() && !os::is_background_thread()) {
    pause();
  }
}

void Member::unless_exiting(const std::function<void()>& action) {
  if (Member* member = current()) {
    const std::shared_lock lock(member->actions_);
    if (!member->exited_) {
      action();
    }
  }
}

void Member::exit(bool failed) {
  exiting_thread_ = journal::this_thread_id();
  writer_.append({.kind = Kind::exiting, .site = exit_site_});
  std::unique_lock lock(groups_mutex_);
  const auto groups = groups_;
  const auto late = std::move(closed_late_);
  lock.unlock();
  // The default group has the lowest id, and goes last.
  for (auto entry = groups.rbegin(); entry != groups.rend(); ++entry) {
    close(entry->first, true, failed);
  }
  for (const auto& group : late) {
    group->transport->close();
  }
  exited_ = true;
  // Not for ever, since a callback of the user's may be waiting for a call that will now be skipped.
  const std::unique_lock no_action_runs(actions_, std::chrono::system_clock::now() + std::chrono::seconds(2));
}

}  // namespace instep::rank
