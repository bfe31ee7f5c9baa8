#include "instep/supervisor/registry.hpp"

#include <sys/eventfd.h>

#include <bit>
#include <random>

#include "instep/os/procfs.hpp"

namespace instep::supervisor {
namespace {

constexpr std::size_t kRememberedPlaces = 4096;

std::string unguessable_name() {
  std::random_device random;
  return "instep-" + std::to_string(getpid()) + "-" + std::to_string(random()) + std::to_string(random());
}

}  // namespace

Registry::Registry(const Settings& settings, const Placement* where, EventQueue& events, Vault& vault)
    : placement(where),
      jobs(vault),
      settings_(settings),
      events_(events),
      socket_name_(unguessable_name()),
      listener_(os::listen_at(socket_name_)),
      doorbell_(os::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an eventfd")) {}

void Registry::add_launched(pid_t pid, std::optional<Rank> rank) {
  const auto process = std::make_shared<Process>(pid);
  process->launched_as = rank;
  process->rank = rank.value_or(0);
  process->facts.launched = rank.has_value();
  launched.push_back(alive[pid] = process);
}

void Registry::watch(std::vector<pollfd>& descriptors) const {
  descriptors.push_back({listener_.get(), POLLIN, 0});
  descriptors.push_back({doorbell_.get(), POLLIN, 0});
  for (const auto& [pid, process] : alive) {
    descriptors.push_back({process->socket.get(), POLLIN, 0});
    descriptors.push_back({process->handle.get(), POLLIN, 0});
  }
}

void Registry::serve(std::span<const pollfd> descriptors, os::Time now) {
  if (eventfd_t rings = 0; descriptors[1].revents != 0) {
    eventfd_read(doorbell_.get(), &rings);
  }
  const bool sample_memory = now - memory_sampled_at_ >= std::chrono::seconds(1);
  memory_sampled_at_ = sample_memory ? now : memory_sampled_at_;

  auto ready = descriptors.subspan(2);
  for (const auto& [pid, process] : std::map(alive)) {
    process->drain(now);
    if (ready[0].revents != 0) {
      read_requests(process, now);
    }
    // A kernel without pidfds shows a death only as a closed socket.
    const bool own_child = std::ranges::find(launched, process) != launched.end();
    const bool gone =
        process->handle
            ? ready[1].revents != 0
            : !process->socket && os::read_stat(pid).value_or(os::ProcessStat{.state = 'Z'}).state == 'Z';
    if (gone && !own_child) {
      end(process, os::status_of_ended(pid, process->handle), now);
    } else if (sample_memory && (process->facts.launched || !process->world.expired())) {
      process->sample_memory();
    }
    ready = ready.subspan(2);
  }
  if (descriptors[0].revents != 0) {
    accept();
  }
}

void Registry::child_ended(pid_t pid, int wait_status, os::Time now) {
  if (const auto found = alive.find(pid); found != alive.end()) {
    end(std::shared_ptr(found->second), wait_status, now);
  }
}

void Registry::end(const std::shared_ptr<Process>& process, std::optional<int> wait_status, os::Time now) {
  process->end(wait_status, now);
  alive.erase(process->facts.pid);
  if (const auto& ending = process->facts.ending; ending && process->launched_as) {
    const int code = ending->signal ? *ending->signal : ending->status.value_or(0);
    events_.push({.kind = Event::Kind::rank_ended,
                  .text = ending->signal ? os::signal_name(code) : "status " + std::to_string(code),
                  .number = *process->launched_as});
  }
}

void Registry::accept() {
  while (auto connection = os::accept_own_user(listener_)) {
    // Whoever joins a group may be stopped, and we signal only our own descendants.
    if (os::descends_from(connection->peer, getpid())) {
      auto& process = alive[connection->peer];
      process = process ? process : std::make_shared<Process>(connection->peer);
      process->socket = std::move(connection->socket);
    }
  }
}

void Registry::read_requests(const std::shared_ptr<Process>& process, os::Time now) {
  auto packet = os::receive_packet(process->socket);
  if (!packet) {
    return;
  }
  try {
    if (auto request = journal::decode_request(packet->bytes)) {
      enclosed_ = packet->descriptors.empty() ? os::Descriptor() : std::move(packet->descriptors[0]);
      // What the rank wrote before it asked comes first.
      process->drain(now);
      const Reply reply = std::visit([&](auto& message) { return answer(process, message, now); }, *request);
      if (os::send_packet(process->socket, journal::encode_reply(reply.value), reply.descriptors)) {
        return;
      }
    }
  } catch (const std::exception& error) {
    events_.push(
        {.text = "cannot serve process " + std::to_string(process->facts.pid) + ": " + error.what()});
  }
  process->socket.close();
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Hello& hello,
                                 os::Time /*now*/) {
  if (hello.version != journal::Layout::kVersion) {
    throw std::runtime_error("it runs another version of instep");
  }
  // A process that has called exec says hello again.
  if (const auto world = std::exchange(process->world, {}).lock()) {
    world->release(process->rank);
  }
  process->facts = {.pid = process->facts.pid,
                    .launched = process->facts.launched,
                    .interpreter = std::move(hello.interpreter)};
  process->lingering.reset();
  os::Descriptor memory = journal::Reader::create();
  process->journal.emplace(memory);
  return {0, {memory.get(), doorbell_.get()}, std::move(memory)};
}

// A process that a wrapper has started is known by its use of the job's store.
bool Registry::joins_all_hosts(const Process& process, const journal::Join& join) {
  if (placement == nullptr || join.size != placement->size()) {
    return false;
  }
  const bool is_rank =
      process.facts.launched || join.meeting_place.ends_with(":" + std::to_string(placement->store_port));
  if (is_rank && !placement->here().contains(join.rank)) {
    events_.push({.text = "a process joins the group as rank " + std::to_string(join.rank) +
                          ", which belongs to another host; on several hosts, each must join as its RANK"});
  }
  return is_rank && placement->here().contains(join.rank);
}

std::shared_ptr<World> Registry::shared_world(cluster::WorldKey key) {
  const auto found = std::ranges::find_if(worlds, [&](const auto& world) { return world->key == key; });
  if (found != worlds.end()) {
    return *found;
  }
  const auto world = std::make_shared<World>(take_id(next_group_), key, placement->size(), placement->here());
  for (const auto& process : launched) {
    world->expect(process->launched_as.value(), process);
  }
  return worlds.emplace_back(world);
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Join& join,
                                 os::Time /*now*/) {
  if (join.rank < 0 || join.rank >= join.size || join.size > journal::kMaxWorldSize) {
    return {};
  }
  if (const auto previous = process->world.lock()) {
    previous->release(process->rank);
  }
  process->rank = join.rank;
  process->timeout = default_timeout(join.timeout_ms).value_or(os::Duration{});
  if (joins_all_hosts(*process, join)) {
    const std::shared_ptr<World> world = shared_world(++shared_worlds_joined_[join.rank]);
    world->seat(join.rank, process);
    world->set_timeout(join.timeout_ms);
    process->world = world;
    const int ranks_per_host = join.size == placement->ranks_per_host ? 0 : placement->ranks_per_host;
    return {std::bit_cast<std::uint64_t>(journal::Join::Answer{
        world->id, static_cast<std::uint16_t>(ranks_per_host), static_cast<std::uint16_t>(world->key - 1)})};
  }
  const std::pair place{join.meeting_place, join.size};
  auto found = std::ranges::find_if(worlds, [&](const auto& world) { return world->admits(join); });
  if (found == worlds.end()) {
    const GroupId id = take_id(next_group_);
    found = worlds.insert(worlds.end(), std::make_shared<World>(id, join, used_places_.contains(place)));
  }
  World& world = **found;
  world.seat(join.rank, process);
  process->world = *found;
  world.of_launched_ranks |= process->facts.launched;
  if (placement == nullptr && process->launched_as == join.rank && join.size == std::ssize(launched)) {
    for (Rank rank = 0; rank < join.size; ++rank) {
      world.expect(rank, launched[rank]);
    }
  }
  if (world.complete() && !settings_.observe && used_places_.size() < kRememberedPlaces) {
    used_places_.insert(place);
  }
  return {std::bit_cast<std::uint64_t>(journal::Join::Answer{world.id})};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::AskReuse& ask,
                                 os::Time /*now*/) {
  using Answer = journal::AskReuse::Answer;
  const auto world = process->world.lock();
  if (!world || world->id != ask.world || !world->reused) {
    return {static_cast<std::uint8_t>(Answer::first_use)};
  }
  return {static_cast<std::uint8_t>(world->joined(0) ? Answer::reused : Answer::reused_and_rank_0_is_late)};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::NewGroup& request,
                                 os::Time /*now*/) {
  const auto world = process->world.lock();
  return {static_cast<std::uint32_t>(world ? world->new_group(process->rank, request, next_group_)
                                           : GroupId::none)};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::AskRoute& ask,
                                 os::Time /*now*/) const {
  using journal::Route;
  const auto world = process->world.lock();
  if (!world || settings_.observe) {
    return {static_cast<std::uint8_t>(Route::stock)};
  }
  const auto [route, memory] =
      world->route(ask.group, settings_.shared_memory ? Route::shared_memory : Route::gloo);
  return {static_cast<std::uint8_t>(route), std::vector(memory < 0 ? 0 : 1, memory)};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::AskBoard& ask,
                                 os::Time /*now*/) {
  const auto world = process->world.lock();
  return {0, world ? world->board(ask.group) : std::vector<int>{}};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Note& note,
                                 os::Time /*now*/) {
  const std::vector<std::string>& files = process->facts.files;
  if (note.site.file != 0 && note.site.file <= files.size()) {
    note.text += " (" + files[note.site.file - 1] + ":" + std::to_string(note.site.line) + ")";
  }
  events_.push({.kind = Event::Kind::note,
                .text = judge::printable(note.text, note.text.size()),
                .name = std::move(note.event),
                .fields = std::move(note.details)});
  return {};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::JoinCircle& join,
                                 os::Time /*now*/) {
  return {static_cast<std::uint32_t>(jobs.join(process, join))};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::OpenJob& open,
                                 os::Time /*now*/) {
  const auto [reached, copy] = jobs.open(*process, open);
  return {reached, std::vector(copy < 0 ? 0 : 1, copy)};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Deposit& deposit,
                                 os::Time /*now*/) {
  jobs.deposit(*process, deposit, std::move(enclosed_));
  return {};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Offer& offer,
                                 os::Time now) {
  jobs.tend(now);
  return {static_cast<std::uint8_t>(jobs.offer(*process, offer, now))};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Raised& raised,
                                 os::Time now) {
  const bool judged = process->facts.launched || !process->world.expired();
  const bool echo = judged && ((raised.cause == journal::Raised::Cause::echo && !settings_.observe) ||
                               (interrupted && raised.type == "KeyboardInterrupt"));
  if (echo) {
    events_.push({.kind = Event::Kind::echo, .text = raised.traceback, .number = process->rank});
  }
  if (!process->facts.raised) {
    process->facts.raised = std::move(raised);
    process->facts.raised_at = now;
  }
  return {echo ? 1U : 0U};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Returned& /*returned*/,
                                 os::Time now) {
  const bool is_rank = process->facts.launched || process->has_joined();
  if (is_rank && !process->lingering) {
    process->lingering.emplace(now);
  }
  return {};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& process, journal::Held& held, os::Time now) {
  auto about = process->lingering ? process->lingering->consider(process->rank, process->facts, held, now)
                                  : std::nullopt;
  if (about) {
    events_.push({.kind = Event::Kind::warning, .about = *about});
  }
  return {about ? 1U : 0U};
}

Registry::Reply Registry::answer(const std::shared_ptr<Process>& /*process*/, journal::Paused& /*pause*/,
                                 os::Time /*now*/) {
  paused = true;
  return {};
}

}  // namespace instep::supervisor
