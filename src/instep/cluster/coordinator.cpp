#include "instep/cluster/coordinator.hpp"

#include <csignal>

#include "instep/os/process.hpp"

namespace instep::cluster {
namespace {

using std::chrono::seconds;
using Stage = Pulse::Stage;

constexpr std::chrono::milliseconds kLookInterval{20};
// Ranks pause together. One that has not done so by then has met a fault.
constexpr seconds kTimeToPause{10};
// Under --observe, for a failure's verdict to come before the other ranks are stopped.
constexpr seconds kTimeForVerdict{3};

bool is_going(const Pulse& pulse) { return pulse.stage != Stage::over; }
bool has_verdict(const Pulse& pulse) { return pulse.verdict.has_value(); }

}  // namespace

Coordinator::Coordinator(const Settings& settings, Job job, HostId own, std::uint64_t session, Time now)
    : settings_(settings),
      job_(std::move(job)),
      own_(own),
      seed_(journal::digest(own, session)),
      roster_(settings, own, session),
      phase_began_(now),
      most_seats_(settings.max_hosts) {}

void Coordinator::receive(std::string_view letter, Time now) {
  if (auto received = roster_.receive(letter, now)) {
    Host& host = *received->first;
    // It has had its verdict, and may come back as a newcomer.
    host.state = host.state == Host::State::lost ? Host::State::present : host.state;
    std::visit([&](auto& message) { handle(host, message, now); }, received->second);
  }
}

void Coordinator::handle(Host& /*host*/, Knock& /*knock*/, Time /*now*/) {}

void Coordinator::handle(Host& host, Apply& application, Time now) {
  if (phase_ == Phase::ended) {
    return;  // it belongs to the next launch, and will knock again when this store has gone
  }
  if (const std::string refusal = roster_.admit(host, std::move(application)); !refusal.empty()) {
    roster_.send(host, Refusal{refusal}, now);
    roster_.send_to_all(Roll{refusal, static_cast<int>(roster_.admitted().size())}, now);
  } else {
    roster_.send(host, Beat{has_job_}, now);
  }
}

void Coordinator::handle(Host& host, Pulse& pulse, Time now) {
  host.pulse = pulse;
  has_job_ |= pulse.has_job;
  const bool in_generation = is_member(host) && pulse.generation == generation_;
  if (pulse.signal != 0 &&
      (host.id == own_ ||
       (is_member(host) && (pulse.signal == SIGINT || !has_finished(host) || phase_ != Phase::running)))) {
    pass_on_signal(host, now);
  } else if (phase_ == Phase::running && in_generation && pulse.paused) {
    change_ = {.reason = "to take in a new host", .growth = true};
    wind_down(now, now + kTimeToPause);
  } else if (phase_ == Phase::running && in_generation &&
             (pulse.stage == Stage::stopping ||
              (pulse.stage == Stage::over && pulse.verdict && !job_.observe))) {
    wind_down(now, now);
  }
  if (in_generation && pulse.verdict && phase_ == Phase::winding_down && !verdict_) {
    verdict_ = pulse.verdict;
  }
}

void Coordinator::handle(Host& host, Report& report, Time now) {
  host.silence_noticed = false;
  if (is_member(host)) {
    take_report(*host.place, std::move(report), now);
  }
}

void Coordinator::take_report(int place, Report report, Time now) {
  if (!inquiry_ || !inquiry_->add(place, std::move(report))) {
    return;
  }
  const bool convicted = any_member(has_verdict);
  if (verdict_ && !convicted) {
    verdict_.reset();
    ruling_.reset();
    send_to_members(Order{generation_, Order::Kind::go_on}, now);
  }
  Findings findings = inquiry_->end_round(convicted);
  for (const Word& word : findings.words) {
    send_to_members(word, now);
  }
  if (findings.ruling) {
    rule(std::move(*findings.ruling), now);
  }
}

void Coordinator::handle(Host& host, Ruling& ruling, Time now) {
  if (phase_ == Phase::running && is_member(host) && ruling.generation == generation_) {
    ruling.world = kLaunch;
    rule(std::move(ruling), now, &host);
    wind_down(now, now);
  }
}

void Coordinator::handle(Host& host, judge::Sighting& sighting, Time now) {
  const bool is_rank = sighting.rank >= 0 && sighting.rank < journal::kMaxWorldSize;
  if (auto warning = is_member(host) && is_rank ? lookout_.add(sighting).warning : std::nullopt) {
    send_to_members(Word{true, std::move(*warning)}, now);
  }
}

void Coordinator::handle(Host& host, Farewell& /*farewell*/, Time now) {
  if (is_member(host) && (host.pulse.signal == 0 || phase_ == Phase::running)) {
    lose({&host}, std::nullopt, now);
  }
  roster_.remove(host);
}

void Coordinator::handle(Host& host, Laps& laps, Time now) {
  if (phase_ != Phase::running || !is_member(host) || laps.generation != generation_ || verdict_) {
    return;
  }
  if (auto warning = pace_.add(laps.laps, static_cast<int>(members_.size()) * job_.ranks_per_host)) {
    send_to_members(Word{true, std::move(*warning)}, now);
  }
}

void Coordinator::tend(Time now) {
  if (inquiry_ && now >= inquiry_->next_round()) {
    std::vector<Probe> probes = inquiry_->begin_round(now);
    for (std::size_t place = 0; place < probes.size(); ++place) {
      if (members_[place]->place) {
        roster_.send(*members_[place], std::move(probes[place]), now);
      }
    }
    answer_for_finished_hosts(now);
  }
  if (now < next_look_ || phase_ == Phase::ended) {
    return;
  }
  next_look_ = now + kLookInterval;
  keep_in_touch(now);
  if (phase_ == Phase::running) {
    run(now);
  }
  if (phase_ == Phase::winding_down && now >= wind_up_at_) {
    wind_up_at_ = os::kNever;
    // The ranks of some hosts may have made a new group, in vain. For those the verdict stands again.
    if (ruling_ && ruling_->world != kLaunch && !job_.observe) {
      ruling_->world = kLaunch;
      send_to_members(*ruling_, now);
    }
    send_to_members(Order{generation_, Order::Kind::wind_up}, now);
  }
  if (phase_ == Phase::winding_down && !any_member(is_going)) {
    conclude_generation(now);
  }
  if (phase_ == Phase::gathering) {
    gather(now);
  }
}

// Every rank gets it, so that a Job saves at one step on all hosts.
void Coordinator::pass_on_signal(const Host& host, Time now) {
  const int signal = host.pulse.signal;
  const bool ends_job = host.id == own_ || signal == SIGINT || !(settings_.elastic() || outlook({}).restart);
  const std::string reason = host.name + " has had " + os::signal_name(signal);
  if (phase_ == Phase::gathering) {
    if (host.id == own_) {
      end(128 + signal, reason, reason, now);
    }
  } else if (phase_ != Phase::ended && (!change_ || change_->growth || (ends_job && change_->signal == 0))) {
    change_ = {.signal = ends_job ? signal : 0, .reason = reason};
    if (phase_ == Phase::running) {
      send_to_members(Order{generation_, Order::Kind::signal, signal, reason}, now, &host);
      wind_down(now, os::kNever);
    }
  }
}

void Coordinator::run(Time now) {
  if (!any_member(is_going)) {
    if (inquiry_) {
      inquiry_->close();
    }
    if (!inquiry_ || inquiry_->is_finished()) {
      wind_down(now, os::kNever);
    }
  } else if (job_.observe && any_member([](const Pulse& pulse) { return pulse.status != 0; })) {
    // Even a supervisor that only observes ends the job when a rank fails, as torchrun does.
    failed_since_ = failed_since_.value_or(now);
    if (verdict_ || now - *failed_since_ >= kTimeForVerdict) {
      wind_down(now, now);
    }
  } else {
    consider_newcomers(now);
  }
}

void Coordinator::rule(Ruling ruling, Time now, const Host* except) {
  verdict_ = ruling.verdict.kind;
  ruling.outlook = outlook(verdict_);
  send_to_members(ruling, now, except);
  ruling_ = std::move(ruling);
}

void Coordinator::wind_down(Time now, Time wind_up_at) {
  phase_ = Phase::winding_down;
  pace_.forget();
  wind_up_at_ = std::min(wind_up_at_, wind_up_at);
  next_look_ = now;
  inquiry_.reset();
}

Outlook Coordinator::outlook(std::optional<judge::Kind> verdict) const {
  if (change_ && change_->signal != 0) {
    return {};
  }
  if (is_change_of_hosts(verdict)) {
    return {true, "the hosts have changed"};
  }
  return job_.forecast(verdict, any_member([](const Pulse& pulse) { return pulse.refused; }));
}

// Such a verdict is no failure, and uses up no restart.
bool Coordinator::is_change_of_hosts(std::optional<judge::Kind> verdict) const {
  return verdict == judge::Kind::unreachable && settings_.elastic();
}

void Coordinator::conclude_generation(Time now) {
  const bool failed =
      (verdict_ && !job_.observe) || any_member([](const Pulse& pulse) { return pulse.status != 0; });
  if (change_ && change_->signal != 0) {
    end(128 + change_->signal, "", change_->reason, now);
    return;
  }
  if (!change_ && !failed) {
    end(0, "", "the job has finished", now);
    return;
  }
  const bool by_change = change_ && !verdict_;
  const Outlook next = by_change ? Outlook{true, change_->reason} : outlook(verdict_);
  if (!next.restart) {
    end(1, verdict_ ? "" : next.reason,
        "the job has failed" + (ruling_ ? ": " + judge::printable(ruling_->verdict.summary, 400) : ""), now);
    return;
  }
  restarts_ += by_change || is_change_of_hosts(verdict_) ? 0 : 1;
  restart_reason_ = next.reason;
  // A Job grows only at a pause, which it can refuse if its state would not fit more ranks.
  most_seats_ =
      has_job_ && !(change_ && change_->growth) ? static_cast<int>(members_.size()) : settings_.max_hosts;
  phase_ = Phase::gathering;
  phase_began_ = now;
  enough_since_.reset();
}

void Coordinator::end(int status, const std::string& reason, const std::string& for_spares, Time now) {
  phase_ = Phase::ended;
  phase_began_ = now;
  for (Host* host : roster_.admitted()) {
    roster_.send(std::vector{host}, End{status, host->place || host->id == own_ ? reason : for_spares}, now);
  }
}

bool Coordinator::is_done(Time now) const {
  return phase_ == Phase::ended && std::ranges::none_of(roster_.admitted(), [&](const Host* it) {
           return it->state == Host::State::present && it->id != own_ &&
                  now - std::min(it->heard_at, phase_began_) < settings_.timeout(has_job_);
         });
}

bool Coordinator::has_finished(const Host& host) const {
  const Pulse& pulse = host.pulse;
  return pulse.generation == generation_ && pulse.stage == Stage::over && pulse.status == 0 && !pulse.verdict;
}

bool Coordinator::is_member(const Host& host) const {
  return host.place && (phase_ == Phase::running || phase_ == Phase::winding_down);
}

void Coordinator::send_to_members(const FromCoordinator& message, Time now, const Host* except) {
  std::vector<Host*> receivers;
  std::ranges::copy_if(members_, std::back_inserter(receivers),
                       [&](const Host* host) { return host->place && host != except; });
  roster_.send(receivers, message, now);
}

}  // namespace instep::cluster
