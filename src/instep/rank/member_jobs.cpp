// What a process asks of its supervisor for its Jobs.

#include <algorithm>
#include <thread>

#include "instep/rank/member.hpp"

namespace instep::rank {

std::shared_ptr<Team> Member::make_team(std::uintptr_t handle,
                                        const std::function<std::uintptr_t()>& connect) {
  const auto world = find(handle);
  if (!world || world->id != world_) {
    return nullptr;
  }
  if (std::ssize(world->local_members()) > collective::kMaxRanks) {
    throw Refusal("instep.Job takes at most " + std::to_string(collective::kMaxRanks) + " ranks on a host");
  }
  const GroupId id =
      begin_group(std::string(journal::kJobGroup), world->members, std::chrono::minutes(30), false);
  // Gloo has connected all ranks by now. Other backends let a rank run ahead of those that are still
  // starting.
  const os::Time deadline = os::after(std::chrono::seconds(world->on_gloo ? 0 : 120));
  Reply reply = ask(journal::AskBoard{id});
  for (; reply.descriptors.empty() && os::Clock::now() < deadline; reply = ask(journal::AskBoard{id})) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (reply.descriptors.size() != 2) {
    abandon(id, false);
    throw Refusal(
        "instep.Job needs all ranks under one `instep run`, `instep watch` or instep.spawn, or on several "
        "hosts "
        "under `instep run --nnodes`");
  }
  std::unique_ptr<Wire> wire;
  try {
    wire = world->spans_hosts() ? Wire::over(connect()) : nullptr;
  } catch (...) {
    abandon(id, false);
    throw;
  }
  const auto group = find_with_handle(id).first;
  group->record({.kind = journal::Record::Kind::wait_ended});
  team_ = id;
  auto team = std::make_shared<Team>(group, reply.descriptors[0], reply.descriptors[1], std::move(wire));
  open_team_ = team;
  return team;
}

Member::GroupId Member::common_id_of(GroupId id) {
  const std::lock_guard lock(groups_mutex_);
  const auto found = groups_.find(id);
  return found == groups_.end() ? GroupId::none : found->second.common_id;
}

Member::GroupId Member::own_id_of(GroupId common) {
  const std::lock_guard lock(groups_mutex_);
  const auto found =
      std::ranges::find_if(groups_, [&](const auto& group) { return group.second.common_id == common; });
  return found == groups_.end() ? GroupId::none : found->first;
}

void Member::note(journal::Note note) { ask(std::move(note)); }

std::int32_t Member::join_circle(bool in_group) {
  return static_cast<std::int32_t>(ask(journal::JoinCircle{in_group}).value);
}

std::pair<journal::Reach, os::Descriptor> Member::open_job(journal::OpenJob request) {
  Reply reply = ask(std::move(request));
  return {reply.value, reply.descriptors.empty() ? os::Descriptor() : std::move(reply.descriptors[0])};
}

void Member::deposit(journal::Deposit request, int memory) {
  ask(std::move(request), std::span(&memory, memory < 0 ? 0 : 1));
}

journal::Offer::Answer Member::offer(journal::Offer request) {
  return static_cast<journal::Offer::Answer>(ask(request).value);
}

}  // namespace instep::rank
