// The coordinator between generations: it waits for hosts, seats them, and takes newcomers in.

#include <csignal>

#include "instep/cluster/coordinator.hpp"

namespace instep::cluster {
namespace {

// Hosts that start together come within this time, and then nothing need be said.
constexpr std::chrono::seconds kRollInterval{1};
constexpr std::chrono::seconds kRollRepeat{60};

std::string count_hosts(int count) { return std::to_string(count) + (count == 1 ? " host" : " hosts"); }

std::string who_has_come(const Settings& settings, const std::vector<Host*>& seats) {
  const bool are_enough = std::ssize(seats) >= settings.min_hosts;
  std::string text = std::to_string(seats.size()) + " of ";
  if (settings.elastic()) {
    text += are_enough ? "at most " : "at least ";
  }
  text += std::to_string(are_enough ? settings.max_hosts : settings.min_hosts);
  text += (seats.size() == 1 ? " hosts has come" : " hosts have come") +
          (seats.empty() ? "" : ": " + name_hosts(seats));
  if (settings.elastic() || seats.empty() ||
      !std::ranges::all_of(seats, [](const Host* it) { return it->node_rank.has_value(); })) {
    return text;
  }
  std::vector<bool> come(settings.max_hosts);
  for (const Host* host : seats) {
    if (*host->node_rank >= 0 && *host->node_rank < settings.max_hosts) {
      come[*host->node_rank] = true;
    }
  }
  std::vector<Rank> missing;
  for (int node = 0; node < settings.max_hosts; ++node) {
    if (!come[node]) {
      missing.push_back(node);
    }
  }
  return text + "; node " + judge::name_ranks(missing) + (missing.size() == 1 ? " is" : " are") + " missing";
}

}  // namespace

void Coordinator::gather(Time now) {
  const std::vector<Host*> seats = roster_.seating(most_seats_, now);
  const bool enough = std::ssize(seats) >= settings_.min_hosts;
  enough_since_ = enough ? std::optional(enough_since_.value_or(now)) : std::nullopt;
  // A job that has begun loses time by waiting, and can take a latecomer in.
  if (enough && (std::ssize(seats) == settings_.max_hosts || generation_ != 0 ||
                 now - *enough_since_ >= settings_.last_call)) {
    begin_generation(seats, now);
  } else if (!enough && now - phase_began_ >= settings_.join_timeout) {
    give_up_gathering(seats, now);
  } else {
    call_roll(seats, now);
  }
}

void Coordinator::call_roll(const std::vector<Host*>& seats, Time now) {
  if (seats.empty() || now - std::max(phase_began_, roll_called_at_) < kRollInterval) {
    return;
  }
  std::string roll = "waiting for hosts; " + who_has_come(settings_, seats);
  if (roll != last_roll_ || now - roll_called_at_ >= kRollRepeat) {
    roll_called_at_ = now;
    last_roll_ = roll;
    roster_.send_to_all(Roll{std::move(roll), static_cast<int>(seats.size())}, now);
  }
}

void Coordinator::give_up_gathering(const std::vector<Host*>& seats, Time now) {
  Ruling ruling{.verdict = {.kind = judge::Kind::absent,
                            .summary = "after " + judge::describe(now - phase_began_) + ", only " +
                                       who_has_come(settings_, seats),
                            .hint = "Each host must run the same command, and reach " + settings_.address +
                                    ".\n--rdzv-conf join_timeout=SECONDS sets how long to wait."}};
  roster_.send_to_all(std::move(ruling), now);
  end(1, "", "", now);
}

void Coordinator::begin_generation(const std::vector<Host*>& seats, Time now) {
  for (Host* host : members_) {
    host->place.reset();
  }
  members_ = seats;
  ++generation_;
  phase_ = Phase::running;
  verdict_.reset();
  ruling_.reset();
  finished_places_.clear();
  change_.reset();
  failed_since_.reset();
  enough_since_.reset();
  last_roll_.clear();
  pause_asked_ = false;
  wind_up_at_ = os::kNever;
  inquiry_.emplace(generation_, Shape{static_cast<int>(seats.size()), job_.ranks_per_host}, job_.policy);

  // The link sends no plan unless the store still has the generation before.
  roster_.outbox.push_back({LinkFrame::Kind::generation, generation_});
  FromCoordinator message = Plan{.generation = generation_,
                                 .restarts = restarts_,
                                 .reason = restart_reason_,
                                 .seed = seed_,
                                 .run_id = settings_.run_id};
  Plan& plan = std::get<Plan>(message);
  std::ranges::transform(seats, std::back_inserter(plan.hosts), &Host::name);
  for (; plan.place < std::ssize(seats); ++plan.place) {
    seats[plan.place]->place = plan.place;
    seats[plan.place]->last_plan = generation_;
    seats[plan.place]->told_to_wait = false;
    roster_.send(*seats[plan.place], message, now);
  }
}

void Coordinator::consider_newcomers(Time now) {
  const auto is_spare = [](const Host* host) { return host->state == Host::State::present && !host->place; };
  if (std::ranges::none_of(roster_.admitted(), is_spare)) {
    enough_since_.reset();
    return;
  }
  const std::vector<Host*> seats = roster_.seating(settings_.max_hosts, now);
  const std::set<const Host*> seated(seats.begin(), seats.end());
  const bool is_ending =
      !finished_places_.empty() || any_member([](const Pulse& it) { return it.stage == Pulse::Stage::over; });
  const bool grows = seats.size() > members_.size() && !is_ending;
  for (Host* host : roster_.admitted()) {
    if (is_spare(host) && host->pulse.stage == Pulse::Stage::over &&
        !std::exchange(host->told_to_wait, true)) {
      const std::string why = host->node_rank
                                  ? "another host has node rank " + std::to_string(*host->node_rank)
                                  : "the job has its " + count_hosts(settings_.max_hosts);
      roster_.send(*host,
                   Roll{seated.contains(host) ? "the job is running, and will take this host in"
                                              : why + "; this one waits as a spare",
                        static_cast<int>(members_.size())},
                   now);
    }
  }
  enough_since_ = grows ? std::optional(enough_since_.value_or(now)) : std::nullopt;
  if (!grows || verdict_ || pause_asked_ ||
      (std::ssize(seats) < settings_.max_hosts && now - *enough_since_ < settings_.last_call)) {
    return;
  }
  if (has_job_ && !job_.observe) {
    pause_asked_ = true;
    send_to_members(Order{generation_, Order::Kind::pause}, now);
  } else {
    change_ = {.reason = "to take in a new host", .growth = true};
    send_to_members(Order{generation_, Order::Kind::signal, SIGTERM, "a new host has come"}, now);
    wind_down(now, os::kNever);
  }
}

}  // namespace instep::cluster
