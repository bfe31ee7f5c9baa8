// Decides for all hosts: who makes up a generation, its verdict, and what follows it. It does no I/O, and
// reads no clock. It runs beside the store, so only the side of a partition that has the store goes on.
#pragma once

#include "instep/cluster/inquiry.hpp"
#include "instep/cluster/roster.hpp"

namespace instep::cluster {

class Coordinator {
 public:
  // What the coordinator's own supervisor knows of the job.
  struct Job {
    int ranks_per_host = 1;
    judge::Policy policy;
    bool observe = false;
    // What would follow a failure with this verdict, or with none, and whether a Job has refused to go on.
    std::function<Outlook(std::optional<judge::Kind>, bool)> forecast;
  };

  Coordinator(const Settings& settings, Job job, HostId own, std::uint64_t session, Time now);

  void receive(std::string_view letter, Time now);
  void tend(Time now);
  // `tend` has nothing pressing to do before this.
  [[nodiscard]] Time next_round() const { return inquiry_ ? inquiry_->next_round() : os::kNever; }
  std::vector<Dispatch> take_outbox() { return std::exchange(roster_.outbox, {}); }
  Wastebasket& wastebasket() { return roster_.wastebasket; }
  [[nodiscard]] bool has_ended() const { return phase_ == Phase::ended; }
  // The job has ended, and every host that will hear so has.
  [[nodiscard]] bool is_done(Time now) const;

 private:
  enum class Phase : std::uint8_t { gathering, running, winding_down, ended };
  // Why a generation winds down, where that is no failure of its ranks.
  struct Change {
    int signal = 0;
    std::string reason;
    bool growth = false;
  };

  void handle(Host& host, Knock& knock, Time now);
  void handle(Host& host, Apply& application, Time now);
  void handle(Host& host, Pulse& pulse, Time now);
  void handle(Host& host, Report& report, Time now);
  void handle(Host& host, Ruling& ruling, Time now);
  void handle(Host& host, judge::Sighting& sighting, Time now);
  void handle(Host& host, Farewell& farewell, Time now);
  void handle(Host& host, Laps& laps, Time now);

  // In gathering.cpp: between generations.
  void gather(Time now);
  void call_roll(const std::vector<Host*>& seats, Time now);
  void give_up_gathering(const std::vector<Host*>& seats, Time now);
  void begin_generation(const std::vector<Host*>& seats, Time now);
  void consider_newcomers(Time now);

  // In losses.cpp.
  void keep_in_touch(Time now);
  void lose(const std::vector<Host*>& hosts, std::optional<Duration> silence, Time now);
  void answer_for_finished_hosts(Time now);

  void take_report(int place, Report report, Time now);
  void pass_on_signal(const Host& host, Time now);
  void run(Time now);
  void rule(Ruling ruling, Time now, const Host* except = nullptr);
  void wind_down(Time now, Time wind_up_at);
  void conclude_generation(Time now);
  void end(int status, const std::string& reason, const std::string& for_spares, Time now);

  void send_to_members(const FromCoordinator& message, Time now, const Host* except = nullptr);
  [[nodiscard]] Outlook outlook(std::optional<judge::Kind> verdict) const;
  [[nodiscard]] bool is_change_of_hosts(std::optional<judge::Kind> verdict) const;
  [[nodiscard]] bool has_finished(const Host& host) const;
  [[nodiscard]] bool is_member(const Host& host) const;
  // Over the pulses of this generation's hosts. One that has yet to begin it counts as running.
  template <typename Test>
  [[nodiscard]] bool any_member(Test test) const {
    return std::ranges::any_of(members_, [&](const Host* host) {
      return host->place &&
             (host->pulse.generation == generation_ ? test(host->pulse)
                                                    : test(Pulse{.stage = Pulse::Stage::running}));
    });
  }

  const Settings& settings_;
  Job job_;
  HostId own_;
  std::uint64_t seed_;
  Roster roster_;
  Phase phase_ = Phase::gathering;
  Time phase_began_;
  Time next_look_{};  // at all hosts, which is too much work for each letter

  Generation generation_ = 0;
  std::vector<Host*> members_;  // by place
  std::optional<Inquiry> inquiry_;
  judge::Lookout lookout_;
  bool has_job_ = false;
  int restarts_ = 0;
  std::string restart_reason_;
  int most_seats_;  // in the next generation
  judge::Pace pace_;

  // Of the present generation.
  std::optional<judge::Kind> verdict_;  // also one that only a host's pulse has told of
  std::optional<Ruling> ruling_;
  std::set<int> finished_places_;  // of hosts that have gone since their ranks finished
  std::optional<Change> change_;
  bool pause_asked_ = false;
  Time wind_up_at_ = os::kNever;
  std::optional<Time> failed_since_;

  std::optional<Time> enough_since_;  // hosts to begin with, or to grow by
  std::string last_roll_;
  Time roll_called_at_{};
};

}  // namespace instep::cluster
