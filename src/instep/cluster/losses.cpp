// The coordinator and the hosts that fall silent or leave.

#include "instep/cluster/coordinator.hpp"

namespace instep::cluster {

void Coordinator::keep_in_touch(Time now) {
  const Duration timeout = settings_.timeout(has_job_);
  // A host whose report was lost on its way would otherwise keep all verdicts from being given.
  const auto silence_of = [&](const Host* host) {
    return now - std::min(host->heard_at, inquiry_ && host->place ? inquiry_->asked_at(*host->place) : now);
  };
  std::vector<Host*> silent;
  bool overdue = false;
  bool unnoticed = false;
  for (Host* host : roster_.admitted()) {
    if (host->state != Host::State::present) {
      continue;
    }
    if (now - host->told_at >= settings_.beat()) {
      roster_.send(*host, Beat{has_job_}, now);
    }
    // Hosts that are cut off together fall silent within a beat of each other.
    if (silence_of(host) >= timeout / 2) {
      silent.push_back(host);
      overdue |= silence_of(host) >= timeout;
      unnoticed |=
          is_member(*host) && !host->silence_noticed && silence_of(host) >= timeout / 2 + settings_.beat();
    }
  }
  if (overdue) {
    std::erase_if(silent,
                  [&](const Host* host) { return silence_of(host) < timeout - 2 * settings_.beat(); });
    lose(silent, timeout, now);
  } else if (unnoticed && phase_ == Phase::running && !verdict_) {
    std::ranges::for_each(silent, [](Host* host) { host->silence_noticed = true; });
    send_to_members(Roll{"waiting for an answer from " + name_hosts(silent),
                         static_cast<int>(members_.size() - silent.size())},
                    now);
  }
}

void Coordinator::lose(const std::vector<Host*>& hosts, std::optional<Duration> silence, Time now) {
  std::vector<Host*> members;
  std::ranges::copy_if(hosts, std::back_inserter(members),
                       [&](const Host* host) { return is_member(*host) && !has_finished(*host); });
  std::ranges::sort(members, {}, &Host::place);
  const bool is_news = !members.empty() && (phase_ == Phase::running || !verdict_);
  if (is_news) {
    const bool one = members.size() == 1;
    judge::Verdict verdict{
        .kind = judge::Kind::unreachable,
        .summary = (one ? "host " : "hosts ") + name_hosts(members) + (one ? " has " : " have ") +
                   (silence ? "not answered for " + judge::describe(*silence) : "left the job"),
        .hint = silence ? std::string(kHintForSilence) : ""};
    for (const Host* host : members) {
      for (Rank local = 0; local < job_.ranks_per_host; ++local) {
        verdict.culprits.push_back(*host->place * job_.ranks_per_host + local);
        verdict.ranks.push_back({verdict.culprits.back(), "unreachable"});
      }
    }
    // Those that are lost get it too, in case they wake.
    rule({.generation = generation_, .verdict = std::move(verdict)}, now);
    inquiry_.reset();
    if (!job_.observe) {
      wind_down(now, now);
    }
  }
  for (Host* host : hosts) {
    // The others, such as a rank 0 that still evaluates, may need nothing more of it.
    if (is_member(*host) && has_finished(*host)) {
      finished_places_.insert(*host->place);
    }
    host->state = Host::State::lost;
    host->place.reset();
  }
  answer_for_finished_hosts(now);
}

void Coordinator::answer_for_finished_hosts(Time now) {
  for (const int place : finished_places_) {
    if (inquiry_) {
      take_report(place, inquiry_->report_of_finished_host(now), now);
    }
  }
}

}  // namespace instep::cluster
