// A process's link to its supervisor, and the groups that it is in.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "instep/os/socket.hpp"
#include "instep/rank/team.hpp"

namespace instep::rank {

class Member {
 public:
  using GroupId = journal::GroupId;
  using Timeout = std::chrono::milliseconds;

  // There is one in a process, and it lives as long. A forked child has none until it connects for itself.
  static Member& connect(const std::string& socket_name, journal::Interpreter interpreter,
                         CallSites::ThreadState thread_state);
  static Member* current();

  // Each records that this thread is making the group, until `attach` or `abandon`. They return none for a
  // group that this rank is not in. `chosen` says that the user chose the timeout.
  GroupId begin_world(const std::string& meeting_place, journal::Rank rank, int size, Timeout timeout,
                      bool chosen);
  GroupId begin_group(const std::string& name, std::vector<journal::Rank> members, Timeout timeout,
                      bool chosen);

  journal::AskReuse::Answer ask_reuse();
  // Of the latest world. See `Join::Answer`.
  [[nodiscard]] int ranks_per_host() const { return joined_.ranks_per_host; }
  [[nodiscard]] int earlier_worlds() const { return joined_.earlier_worlds; }

  // From now on `find(handle)` gives the group. `on_gloo` says that Gloo is its backend for CPU tensors.
  // Returns whether the supervisor keeps the group's time, so that Gloo's timeout may be set to `lifted`.
  bool attach(GroupId id, std::uintptr_t handle, bool on_gloo, Timeout lifted);
  void abandon(GroupId id, bool timed_out);
  // Waits for the group's collectives unless `unwinding` or not `drain`.
  void close(GroupId id, bool drain, bool unwinding);

  [[nodiscard]] std::shared_ptr<Group> find(std::uintptr_t handle);
  [[nodiscard]] std::pair<std::shared_ptr<Group>, std::uintptr_t> find_with_handle(GroupId id);

  // A group's id holds only on its host. Its common id is the same on all, and equal to that on one host.
  [[nodiscard]] GroupId common_id_of(GroupId id);
  [[nodiscard]] GroupId own_id_of(GroupId common);

  // Every rank of the world calls it. Null unless `handle` is that of a guarded default group. Across hosts,
  // `connect` gives what `Wire::over` takes.
  std::shared_ptr<Team> make_team(std::uintptr_t handle, const std::function<std::uintptr_t()>& connect);
  void note(journal::Note note);
  journal::Meter& meter() { return writer_.meter(); }
  void show_data_wait(pid_t worker, std::int64_t sample) { writer_.show_data_wait({worker, sample}); }

  // For the faults that make no noise.
  journal::Site users_line() { return sites_.here().site; }
  void show_replica(std::uintptr_t handle, journal::Glimpse glimpse);
  void note_repeated_order(journal::Site site) { ask(journal::RepeatedOrder{site}); }

  // For hand-overs. See the requests of these names.
  std::int32_t join_circle(bool in_group);
  std::pair<journal::Reach, os::Descriptor> open_job(journal::OpenJob request);
  void deposit(journal::Deposit request, int memory);
  journal::Offer::Answer offer(journal::Offer request);
  [[nodiscard]] bool pause_is_asked() const { return writer_.pause_is_asked(); }
  void note_pause() { ask(journal::Paused{}); }
  void show_reach(journal::Reach reach) { writer_.show_reach(reach); }
  [[nodiscard]] GroupId ended_world() const { return writer_.ended_world(); }
  GroupId await_verdict(GroupId known) { return writer_.await_verdict(known); }

  // Our transport learns of a verdict by itself. For Gloo, a thread then calls the group's first `interrupt`.
  void interrupt_on_verdict(const Group& group, std::function<void()> interrupt);

  [[nodiscard]] const journal::Interpreter& interpreter() const { return interpreter_; }
  // Returns whether a verdict will stand for the traceback. `stack` has its innermost frame first.
  bool report(journal::Raised raised, const std::vector<journal::Frame>& stack);
  // Remembers this line as the one from which the program may be about to exit.
  void note_exit_call() { exit_site_ = sites_.here().site; }
  void note_return() { ask(journal::Returned{}); }
  bool may_leave(journal::Held holders) { return ask(std::move(holders)).value != 0; }
  // Closes every group.
  void exit(bool failed);
  // A daemon thread whose call fails because the program ends never returns from this. Python would abort
  // the process if the thread took the GIL while the interpreter shuts down.
  static void stay_if_exiting();
  // For threads that `exit` cannot join, such as Gloo's, when they may take the GIL, as freeing a tensor
  // does. `exit` waits for an action that has begun, and later ones are skipped.
  static void unless_exiting(const std::function<void()>& action);

 private:
  struct Entry {
    std::shared_ptr<Group> group;
    journal::Serial made{};
    GroupId common_id = GroupId::none;
    std::uintptr_t handle = 0;
    std::function<void()> interrupt;
  };
  struct Reply {
    std::uint64_t value;
    std::vector<os::Descriptor> descriptors;
  };

  Member(os::Descriptor socket, Reply welcome, journal::Interpreter interpreter,
         CallSites::ThreadState thread_state);
  static Reply ask(const os::Descriptor& socket, journal::Request request,
                   std::span<const int> descriptors = {});
  Reply ask(journal::Request request, std::span<const int> descriptors = {});
  GroupId begin(GroupId id, const std::string& name, journal::Op op, std::vector<journal::Rank> members,
                Timeout timeout, bool chosen);
  Entry take(GroupId id);
  [[noreturn]] void interrupt_after_verdicts();

  os::Descriptor socket_;
  std::mutex socket_mutex_;
  journal::Interpreter interpreter_;
  journal::Writer writer_;
  CallSites sites_;
  journal::Rank rank_ = 0;
  journal::Join::Answer joined_;
  GroupId world_ = GroupId::none;
  GroupId team_ = GroupId::none;
  std::weak_ptr<Team> open_team_;
  std::once_flag interrupter_started_;
  journal::Site exit_site_;
  std::atomic<std::int32_t> exiting_thread_ = 0;

  std::shared_timed_mutex actions_;
  std::atomic<bool> exited_ = false;

  std::mutex groups_mutex_;
  std::map<GroupId, Entry> groups_;
  std::map<std::uint64_t, std::uint64_t> made_alike_;  // how many groups of a world have one name and members
  std::map<std::uintptr_t, std::shared_ptr<Group>> attached_;
  std::vector<std::shared_ptr<Group>>
      closed_late_;  // destroyed from a callback, which cannot join its own thread
};

}  // namespace instep::rank
