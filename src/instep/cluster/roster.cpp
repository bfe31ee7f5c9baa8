#include "instep/cluster/roster.hpp"

namespace instep::cluster {
namespace {

constexpr std::size_t kMaxKnownHosts = 1U << 20U;
constexpr std::size_t kMaxNameWidth = 64;
constexpr std::size_t kMaxTermWidth = 200;

std::string differences(const Terms& theirs, const std::string& their_name, const Terms& ours,
                        const std::string& our_name) {
  std::map<std::string, std::array<std::string, 2>> values;
  for (const auto& [name, value] : theirs) {
    values[name][0] = value;
  }
  for (const auto& [name, value] : ours) {
    values[name][1] = value;
  }
  const auto shown = [](const std::string& text) {
    return text.empty() ? "unset" : judge::printable(text, kMaxTermWidth);
  };
  std::string text;
  for (const auto& [name, both] : values) {
    if (both[0] != both[1] && text.size() < 16 * kMaxTermWidth) {
      text += "\n  " + shown(name) + ": " + shown(both[0]) + " on " + their_name + ", but " + shown(both[1]) +
              " on " + our_name;
    }
  }
  return text;
}

}  // namespace

std::optional<std::pair<Host*, FromHost>> Roster::receive(std::string_view letter, Time now) {
  const Opened opened = open(letter, settings_.sign);
  const Envelope& envelope = opened.envelope;
  const auto drop = [&](Flaw flaw) {
    wastebasket.add(flaw);
    return std::nullopt;
  };
  if (opened.flaw) {
    answer_stranger(opened, now);
    return drop(*opened.flaw);
  }
  const auto known = hosts_.find(envelope.sender);
  const bool is_new = known == hosts_.end();
  if (envelope.receiver != kCoordinator || envelope.session != (is_new ? 0 : session_) ||
      (!is_new &&
       (envelope.number <= known->second.last_number || known->second.state == Host::State::gone))) {
    return drop(Flaw::replayed);
  }
  std::optional<FromHost> message = decode_from_host(opened.body, now);
  if (!message || is_new != std::holds_alternative<Knock>(*message) || envelope.sender == kCoordinator ||
      (is_new && hosts_.size() >= kMaxKnownHosts)) {
    return drop(Flaw::garbage);
  }
  Host& host = hosts_.try_emplace(envelope.sender, Host{envelope.sender}).first->second;
  host.last_number = envelope.number;
  host.heard_at = now;
  if (is_new) {
    send(host, Challenge{}, now);
    return std::nullopt;
  }
  if ((host.state == Host::State::knocking) != std::holds_alternative<Apply>(*message)) {
    return std::holds_alternative<Apply>(*message) ? drop(Flaw::garbage) : std::nullopt;
  }
  return std::pair(&host, std::move(*message));
}

// From the signature of the answer, a host with another token can tell its user what is wrong.
void Roster::answer_stranger(const Opened& opened, Time now) {
  constexpr std::chrono::milliseconds kEach{100};
  constexpr std::chrono::seconds kBurst{10};
  const Envelope& envelope = opened.envelope;
  if (opened.flaw == Flaw::unsigned_letter && envelope.session == 0 && envelope.sender != kCoordinator &&
      !hosts_.contains(envelope.sender) && strangers_answered_until_ < now + kBurst) {
    strangers_answered_until_ = std::max(strangers_answered_until_, now) + kEach;
    post(envelope.sender, "");
  }
}

void Roster::post(HostId to, std::string_view body) {
  outbox.push_back(
      {.number = to, .letter = seal({kCoordinator, to, session_, ++last_number_}, body, settings_.sign)});
}

void Roster::send(Host& host, const FromCoordinator& message, Time now) {
  host.told_at = now;
  post(host.id, encode(message, now));
}

void Roster::send_to_all(const FromCoordinator& message, Time now) { send(admitted_, message, now); }

void Roster::send(const std::vector<Host*>& hosts, const FromCoordinator& message, Time now) {
  const std::string body = encode(message, now);
  for (Host* host : hosts) {
    if (host->state == Host::State::present) {
      host->told_at = now;
      post(host->id, body);
    }
  }
}

std::string Roster::admit(Host& host, Apply application) {
  host.name = judge::printable(application.name, kMaxNameWidth);
  host.node_rank = application.node_rank;
  const std::string own_name = judge::printable(settings_.name, kMaxNameWidth);
  if (std::string text = differences(application.terms, host.name, settings_.terms, own_name);
      !text.empty()) {
    host.state = Host::State::gone;
    return host.name + " cannot join, since it differs from the coordinator:" + text;
  }
  host.state = Host::State::present;
  admitted_.insert(host.id == own_ ? admitted_.begin() : admitted_.end(), &host);
  return "";
}

void Roster::remove(Host& host) {
  host.state = Host::State::gone;
  host.place.reset();
  std::erase(admitted_, &host);
}

std::vector<Host*> Roster::seating(int most, Time now) const {
  if (admitted_.empty() || admitted_[0]->id != own_) {
    return {};
  }
  std::vector<Host*> chosen;
  std::set<int> node_ranks;
  for (const bool seated : {true, false}) {
    for (Host* host : admitted_) {
      // One that has missed a few beats may be dead already.
      const bool ready = host->state == Host::State::present && now - host->heard_at < 4 * settings_.beat() &&
                         host->pulse.signal == 0 &&
                         (host->place || (host->pulse.stage == Pulse::Stage::over &&
                                          host->pulse.generation >= host->last_plan));
      if ((host->place || host->id == own_) == seated && ready && std::ssize(chosen) < most &&
          (!host->node_rank || node_ranks.insert(*host->node_rank).second)) {
        chosen.push_back(host);
      }
    }
  }
  if (chosen.empty() || chosen[0]->id != own_) {
    return {};
  }
  std::vector<Host*> seats(chosen.size());
  std::erase_if(chosen, [&](Host* host) {
    const int wish = host->id == own_ ? 0 : host->node_rank.value_or(host->place.value_or(-1));
    return wish >= 0 && wish < std::ssize(seats) && seats[wish] == nullptr && (seats[wish] = host) != nullptr;
  });
  auto next = chosen.begin();
  for (Host*& seat : seats) {
    seat = seat != nullptr ? seat : *next++;
  }
  return seats;
}

std::string name_hosts(const std::vector<Host*>& hosts) {
  std::vector<std::string> names;
  std::ranges::transform(hosts, std::back_inserter(names), &Host::name);
  return judge::name_some(names, 6);
}

}  // namespace instep::cluster
