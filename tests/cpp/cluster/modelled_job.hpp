// A real coordinator and real delegates on a modelled network. The hosts' ranks are only a model.
#pragma once

#include <csignal>
#include <queue>

#include "instep/cluster/coordinator.hpp"
#include "instep/cluster/delegate.hpp"

namespace instep::cluster {

using namespace std::chrono_literals;

// Stands in for HMAC, which instep takes from Python.
inline Sign signer(std::uint64_t token) {
  return [token](std::string_view bytes) {
    return std::to_string(journal::digest(token, std::hash<std::string_view>{}(bytes)));
  };
}

struct ModelledHost {
  ModelledHost(Settings given, HostId id, Time now)
      : settings(std::move(given)), delegate(settings, id, now) {}

  template <typename Message>
  [[nodiscard]] std::vector<Message> heard() const {
    std::vector<Message> found;
    for (const FromCoordinator& message : messages) {
      if (const auto* it = std::get_if<Message>(&message)) {
        found.push_back(*it);
      }
    }
    return found;
  }

  Settings settings;
  Delegate delegate;
  Pulse pulse;
  int place = 0;
  bool cut_off = false;  // its letters wait, as they do in TCP
  std::vector<std::string> held;
  std::vector<FromCoordinator> messages;  // but for probes
  std::optional<Time> ruled_at;
};

class ModelledJob {
 public:
  static constexpr auto kLatency = 1ms;
  // The store takes one letter at a time, over a link of 1 Gbit/s.
  static constexpr auto kStorePerLetter = 50us;
  static constexpr auto kStorePerByte = 8ns;
  static constexpr auto kTimeToSample = 20ms;
  static constexpr auto kTurn = 50ms;

  ModelledJob(int min_hosts, int max_hosts, int ranks_per_host = 1)
      : settings{.name = "host0",
                 .min_hosts = min_hosts,
                 .max_hosts = max_hosts,
                 .sign = signer(1),
                 .terms = {{"torch", "2.11"}},
                 .join_timeout = 600s,
                 .last_call = 5s},
        coordinator(settings,
                    {.ranks_per_host = ranks_per_host,
                     .forecast = [this](auto /*verdict*/, bool /*refused*/) { return Outlook{restarts}; }},
                    1, 77, now) {}

  ModelledHost& add(const std::function<void(Settings&)>& change = [](Settings&) {}) {
    Settings own = settings;
    own.name = "host" + std::to_string(hosts.size());
    change(own);
    return hosts.emplace_back(own, hosts.size() + 1, now);
  }

  void add(int count) {
    for (; count > 0; --count) {
      add();
    }
  }

  void run_for(Duration duration) {
    for (const Time end = now + duration; now < end;) {
      now = std::max(now, std::min({end, next_turn_, coordinator.next_round(),
                                    in_flight_.empty() ? os::kNever : in_flight_.top().at}));
      while (!in_flight_.empty() && in_flight_.top().at <= now) {
        const Letter letter = in_flight_.top();
        in_flight_.pop();
        deliver(letter.to, letter.bytes);
      }
      coordinate([&] { coordinator.tend(now); });
      if (now >= next_turn_) {
        next_turn_ = now + kTurn;
        std::ranges::for_each(hosts, [&](ModelledHost& host) { take_turn(host); });
      }
    }
  }

  void deliver(HostId to, const std::string& letter) {
    if (to == kCoordinator) {
      if (keeps_letters) {
        letters_to_coordinator.push_back(letter);
      }
      coordinate([&] { coordinator.receive(letter, now); });
    } else if (ModelledHost& host = hosts.at(to - 1); host.cut_off) {
      host.held.push_back(letter);
    } else if (auto message = host.delegate.receive(letter, now)) {
      obey(host, *message);
    }
  }

  Time now{1h};
  Settings settings;
  bool restarts = true;
  Coordinator coordinator;
  std::deque<ModelledHost> hosts;
  // What a host's ranks show.
  std::function<Report(const ModelledHost&, const Probe&)> report = [](const ModelledHost&,
                                                                       const Probe& probe) {
    return Report{probe.generation, {{.world = kLaunch, .testimony = Testimony{}}}};
  };

  bool keeps_letters = true;
  std::vector<std::string> letters_to_coordinator;
  std::vector<Generation> generations_in_store;
  std::uint64_t bytes_sent = 0;
  // The coordinator's real time. If it counts, the modelled clock moves by it.
  Duration work{};
  bool work_counts = false;

 private:
  struct Letter {
    Time at;
    HostId to;
    std::string bytes;
    bool operator<(const Letter& other) const { return at > other.at; }
  };

  template <typename Work>
  void coordinate(Work step) {
    const Time began = os::Clock::now();
    step();
    const Duration took = os::Clock::now() - began;
    work += took;
    now += work_counts ? took : Duration{};
    post(coordinator.take_outbox(), {});
  }

  void post(std::vector<Dispatch> dispatches, Duration delay) {
    for (Dispatch& it : dispatches) {
      if (it.kind == LinkFrame::Kind::generation) {
        generations_in_store.push_back(static_cast<Generation>(it.number));
        continue;
      }
      bytes_sent += it.letter.size();
      store_free_at_ = std::max(store_free_at_, now + delay + kLatency) + kStorePerLetter +
                       kStorePerByte * static_cast<std::int64_t>(it.letter.size());
      in_flight_.push({store_free_at_, it.number, std::move(it.letter)});
    }
  }

  void take_turn(ModelledHost& host) {
    if (!host.cut_off) {
      for (const std::string& letter : std::exchange(host.held, {})) {
        deliver(host.delegate.id(), letter);
      }
      host.delegate.show(host.pulse, now);
      post(host.delegate.take_outbox(), {});
    }
  }

  void obey(ModelledHost& host, const FromCoordinator& message) {
    using Stage = Pulse::Stage;
    if (const auto* probe = std::get_if<Probe>(&message)) {
      host.delegate.show(host.pulse, now);
      host.delegate.send(report(host, *probe), now);
      const bool samples = std::ranges::any_of(probe->worlds, &WorldProbe::testify);
      post(host.delegate.take_outbox(), samples ? kTimeToSample : 0ms);
      return;
    }
    host.messages.push_back(message);
    if (const auto* plan = std::get_if<Plan>(&message)) {
      host.place = plan->place;
      host.pulse = {.generation = plan->generation, .stage = Stage::running, .has_job = host.pulse.has_job};
    } else if (const auto* ruling = std::get_if<Ruling>(&message)) {
      host.ruled_at = now;
      host.pulse.verdict = ruling->verdict.kind;
      host.pulse.status = 1;
      host.pulse.stage = Stage::over;
    } else if (const auto* order = std::get_if<Order>(&message);
               order != nullptr && order->kind != Order::Kind::go_on) {
      host.pulse.paused |= order->kind == Order::Kind::pause;
      host.pulse.status |= host.pulse.paused ? 0 : 1;
      host.pulse.stage = Stage::over;
    }
  }

  std::priority_queue<Letter> in_flight_;
  Time store_free_at_{};
  Time next_turn_{};
};

}  // namespace instep::cluster
