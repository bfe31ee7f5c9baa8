// What a process asks of its supervisor for its Jobs.

#include <thread>

#include "instep/rank/member.hpp"

namespace instep::rank {

std::shared_ptr<Team> Member::make_team(std::uintptr_t handle) {
  const auto world = find(handle);
  if (!world || world->id != world_) {
    return nullptr;
  }
  if (world->size() > collective::kMaxRanks) {
    throw Refusal("instep.Job takes at most " + std::to_string(collective::kMaxRanks) + " ranks");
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
        "instep.Job needs all ranks on one host, under one `instep run`, `instep watch` or instep.spawn");
  }
  const auto group = find_with_handle(id).first;
  group->record({.kind = journal::Record::Kind::wait_ended});
  team_ = id;
  return std::make_shared<Team>(group, reply.descriptors[0], reply.descriptors[1]);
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
