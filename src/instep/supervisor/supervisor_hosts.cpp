// The supervisor as one of a job's hosts: it starts, stops and ends when the coordinator says so.

#include "instep/supervisor/supervisor.hpp"
#include "instep/supervisor/testimony.hpp"
#include "instep/supervisor/warm_parent.hpp"

namespace instep::supervisor {

void Supervisor::join_hosts() {
  const auto outlook = [this](std::optional<judge::Kind> verdict, bool refused) {
    const RestartDecision next = forecast(verdict, refused);
    return cluster::Outlook{next.restart, next.reason};
  };
  envoy_.emplace(settings_, events_,
                 cluster::Coordinator::Job{static_cast<int>(settings_.commands.size()), settings_.policy,
                                           settings_.observe, outlook},
                 now_);
}

void Supervisor::turn_among_hosts() {
  if (running_ && !attempt_) {
    launch_when_ready();
  } else if (running_) {
    if (pause_asked_) {
      attempt_->ask_for_pause();
    }
    running_ = !attempt_->advance(now_, other_children());
    if (!running_) {
      survey(true);
    }
    if (warm_ != nullptr && (settings_.hosts->settings.elastic() || forecast(std::nullopt).restart)) {
      warm_->start();
    }
  }
  for (cluster::FromCoordinator& message : envoy_->receive(now_)) {
    if (!ending_) {
      std::visit([this](auto& it) { obey(it); }, message);
    }
  }
  if (!ending_) {
    keep_in_touch();
  }
  envoy_->flush(now_);
  if (ending_ && !running_ && (envoy_->leave(now_) || impatient_)) {
    envoy_.reset();
    const bool in_verdict = judged_between_attempts_ || (attempt_ && attempt_->verdict());
    if (!in_verdict && !ending_->reason.empty()) {
      events_.push({.text = ending_->reason});
    }
    end(detached_ && attempt_ ? attempt_->status() : ending_->status, in_verdict);
  }
}

void Supervisor::keep_in_touch() {
  const cluster::Settings& hosts = settings_.hosts->settings;
  show_pulse();
  if (envoy_->has_wrong_token(now_)) {
    ending_ = {1, "the coordinator at " + hosts.address +
                      " does not admit this host, since INSTEP_TOKEN differs; give all hosts the same one"};
  } else if (auto trouble = envoy_->find_trouble(placement_ ? placement_->plan.hosts[0] : "", now_)) {
    lose_coordinator(std::move(*trouble));
  } else if (finish_requested_ || faults_ > 0) {
    ending_ = {1};
  } else if (stop_signal_ && !running_ && (!hosts.coordinates || !envoy_->is_admitted() || impatient_)) {
    ending_ = {1};  // the coordinator stays until the others have stopped too
  }
}

void Supervisor::lose_coordinator(judge::Verdict verdict) {
  ending_ = {1};
  // A host that is stopping anyway has had its last word.
  if (stop_signal_ || (attempt_ && attempt_->verdict() && !attempt_->restart_is_due())) {
    if (running_ && attempt_ && !settings_.observe) {
      attempt_->wind_up(now_);
    }
    return;
  }
  for (Rank rank = 0; placement_ && rank < placement_->ranks_per_host; ++rank) {
    verdict.culprits.push_back(rank);
    verdict.ranks.push_back({rank, "unreachable"});
  }
  detached_ = settings_.observe && running_ && attempt_;
  // Only an attempt with no verdict of its own can take this one.
  const bool for_attempt = attempt_ && !attempt_->verdict();
  cluster::Ruling ruling{.generation = for_attempt ? placement_->plan.generation : 0,
                         .verdict = std::move(verdict)};
  obey(ruling);
  if (attempt_) {
    attempt_->go_on_alone(now_);
  }
}

void Supervisor::show_pulse() {
  using Stage = cluster::Pulse::Stage;
  cluster::Pulse pulse{.generation = placement_ ? placement_->plan.generation : 0,
                       .stage = running_ ? Stage::running : Stage::over,
                       .signal = stop_signal_ ? stop_signal_->number : 0,
                       .has_job = vault_.has_job()};
  if (attempt_) {
    pulse.stage = running_ && attempt_->was_stopped() ? Stage::stopping : pulse.stage;
    pulse.status = running_ ? static_cast<int>(attempt_->has_failed_rank()) : attempt_->status();
    pulse.verdict = attempt_->verdict();
    pulse.refused = attempt_->refused();
    pulse.paused = attempt_->registry().paused;
  }
  if (auto charge = pulse.stage != Stage::running && pulse.verdict ? attempt_->take_charge() : std::nullopt) {
    charge->generation = pulse.generation;
    envoy_->send(std::move(*charge), now_);
  }
  envoy_->show(pulse, now_);
}

bool Supervisor::is_current(cluster::Generation generation) const {
  return placement_ && placement_->plan.generation == generation;
}

void Supervisor::obey(cluster::Plan& plan) {
  if (stop_signal_ || plan.place < 0 || plan.place >= std::ssize(plan.hosts)) {
    return;
  }
  if (placement_) {
    events_.push({.kind = Event::Kind::restarting, .text = plan.reason, .number = ++attempt_number_});
    vault_.next_attempt(plan.restarts > restarts_);
  }
  attempt_.reset();
  restarts_ = plan.restarts;
  placement_ = {std::move(plan), static_cast<int>(settings_.commands.size()), settings_.hosts->store_port};
  const cluster::Plan& it = placement_->plan;
  const bool is_news = told_roll_ || it.generation > 1 || settings_.hosts->settings.elastic();
  const std::string text =
      "generation " + std::to_string(it.generation) + " has " + std::to_string(placement_->size()) +
      (placement_->size() == 1 ? " rank" : " ranks") + ", on " + judge::name_some(it.hosts, 6);
  events_.push({.kind = Event::Kind::hosts_note,
                .text = is_news ? text : "",
                .name = "generation",
                .fields = R"({"generation": )" + std::to_string(it.generation) + R"(, "hosts": )" +
                          std::to_string(it.hosts.size()) + R"(, "place": )" + std::to_string(it.place) +
                          "}"});
  running_ = true;
  pause_asked_ = judged_between_attempts_ = detached_ = false;
  prepare_attempt();
}

void Supervisor::obey(cluster::Probe& probe) {
  // The coordinator must know of a pause or a signal before it hears how the ranks have ended.
  show_pulse();
  envoy_->send(attempt_ && is_current(probe.generation)
                   ? answer_probe(probe, settings_, attempt_->registry(), now_)
                   : cluster::Report{probe.generation},
               now_);
}

void Supervisor::obey(cluster::Ruling& ruling) {
  if (placement_) {
    placement_->name_hosts(ruling.verdict);
  }
  if (attempt_ && is_current(ruling.generation)) {
    // The coordinator has given this host up, and no longer follows its ranks.
    if (settings_.observe && ruling.verdict.kind == judge::Kind::unreachable &&
        std::ranges::binary_search(ruling.verdict.culprits, placement_->here().first)) {
      detached_ = true;
      attempt_->go_on_alone(now_);
    }
    attempt_->rule(std::move(ruling), now_);
    return;
  }
  if (!attempt_) {
    running_ = false;
  }
  if (!ruling.outlook.restart && vault_.has_copy()) {
    ruling.verdict.hint += (ruling.verdict.hint.empty() ? "" : "\n") + vault_.advice;
  }
  judged_between_attempts_ = true;
  events_.push({.kind = Event::Kind::verdict, .about = std::move(ruling.verdict), .details = ruling.details});
}

void Supervisor::obey(cluster::Word& word) {
  if (placement_) {
    placement_->name_hosts(word.about);
  }
  events_.push({.kind = word.is_warning ? Event::Kind::warning : Event::Kind::notice, .about = word.about});
}

void Supervisor::obey(cluster::Order& order) {
  using Kind = cluster::Order::Kind;
  if (order.kind == Kind::go_on) {
    events_.push({.kind = Event::Kind::regrouped});
    return;
  }
  if (!running_ || !is_current(order.generation)) {
    return;
  }
  if (order.kind == Kind::pause) {
    pause_asked_ = true;
  } else if (!attempt_) {
    running_ = false;
  } else if (order.kind == Kind::wind_up) {
    attempt_->wind_up(now_);
  } else if (!attempt_->was_stopped()) {
    events_.push({.text = order.reason + ": stopping the ranks"});
    attempt_->stop(order.signal, settings_.shutdown_timeout, now_);
  }
}

void Supervisor::obey(cluster::Roll& roll) {
  told_roll_ = true;
  say_lines(roll.text, R"({"present": )" + std::to_string(roll.present) + "}", "hosts");
}

void Supervisor::obey(cluster::Refusal& refusal) {
  say_lines(refusal.reason, "", "refused");
  ending_ = {1};
}

void Supervisor::obey(cluster::End& end) {
  ending_ = std::move(end);
  if (running_ && attempt_ && !detached_) {
    attempt_->wind_up(now_);  // it was lost, and has woken too late
  }
  running_ &= attempt_.has_value();
}

void Supervisor::say_lines(std::string_view text, std::string fields, std::string name) {
  std::string safe;
  for (std::size_t start = 0, stop = 0; start < text.size(); start = stop + 1) {
    stop = std::min(text.find('\n', start), text.size());
    safe += (start == 0 ? "" : "\n") + judge::printable(text.substr(start, stop - start), text.size());
  }
  events_.push(
      {.kind = Event::Kind::hosts_note, .text = safe, .name = std::move(name), .fields = std::move(fields)});
}

}  // namespace instep::supervisor
