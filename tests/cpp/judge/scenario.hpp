// Scenarios as text: what the ranks do goes in, and the judge's opinion comes out.
//
// Statements end with a semicolon or a line, and each is one of
//   +300ms, +2s, +30min   time passes, until there is a verdict
//   group RANKS           makes the next group, from 1
//   RANKS OPERATION ...   a call and a wait for it, such as `0,2-4 all_reduce float32[9] line=21`
//   RANKS VERB ...        see `act`
// Calls take `async`, `device`, `uneven`, `max`, `in_step`, `gradients=PASS`, and `in=GROUP`, `root=`,
// `tag=`, `parts=`, `line=`, `thread=` and `timeout=SECONDS`.
#pragma once

#include <sstream>
#include <stdexcept>

#include "judge/host.hpp"

namespace instep::judge {

class Scenario : public Host {
 public:
  explicit Scenario(int size, std::optional<Duration> timeout = kGroupTimeout,
                    std::optional<Rank> unjoined = {})
      : Host(size, timeout) {
    for (Rank rank = 0; rank < size; ++rank) {
      if (rank != unjoined) {
        ledger.join(rank);
      }
      facts[rank].threads = {in_script(facts[rank].pid)};
    }
  }

  // Returns such as "none", "notice of stalled, rank 1", "mismatch" or "left, ranks 1 and 2".
  std::string play(std::string script) {
    std::ranges::replace(script, ';', '\n');
    std::istringstream lines(script);
    for (std::string line; std::getline(lines, line);) {
      words_.clear();
      std::istringstream split(line);
      for (std::string word; split >> word;) {
        words_.push_back(word);
      }
      if (!words_.empty()) {
        follow();
      }
    }
    if (!opinion.verdict && !opinion.notice) {
      return "none";
    }
    return (opinion.verdict ? "" : "notice of ") + std::string(name_of(said().kind)) +
           (said().culprits.empty() ? "" : ", " + name_ranks(said().culprits));
  }

  [[nodiscard]] const Verdict& said() const {
    return opinion.verdict ? *opinion.verdict : opinion.notice.value().about;
  }

  // It starts on a new line, as a raw string does.
  [[nodiscard]] std::string printed(const Verdict& verdict) const {
    const auto source = [](const std::string& file, int line) {
      return std::pair(file, line == 21 ? "loss.backward()" : "code()");
    };
    return "\n" + format(verdict, source, "");
  }
  [[nodiscard]] std::string printed() const { return printed(said()); }

  Opinion opinion;

 private:
  using Type = Record::Kind;
  using Cause = journal::Raised::Cause;

  static inline const std::map<std::string, Op> kJobCalls{{"next_epoch", Op::job_epoch},
                                                          {"next_batch", Op::job_batch},
                                                          {"agreement", Op::job_step},
                                                          {"job.once", Op::job_once},
                                                          {"job.metrics", Op::job_metrics}};

  static std::vector<Rank> ranks_in(const std::string& text) {
    std::vector<Rank> ranks;
    std::istringstream items(text);
    for (std::string item; std::getline(items, item, ',');) {
      for (Rank rank = std::stoi(item); rank <= std::stoi(item.substr(item.find('-') + 1)); ++rank) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  [[nodiscard]] bool has(const char* flag) const { return std::ranges::count(words_, flag) != 0; }

  [[nodiscard]] int value(const std::string& key, int otherwise = 0) const {
    const auto found =
        std::ranges::find_if(words_, [&](const auto& word) { return word.starts_with(key + "="); });
    return found == words_.end() ? otherwise : std::stoi(found->substr(key.size() + 1));
  }

  void follow() {
    const std::string& first = words_[0];
    if (first[0] == '+') {
      pass(std::stoi(first) * (first.ends_with("ms") ? 1ms : (first.ends_with("min") ? 60000ms : 1000ms)));
    } else if (first == "group") {
      ++groups_;
      ledger.add_group(GroupId{groups_ + 1}, std::to_string(groups_), ranks_in(words_[1]), kGroupTimeout);
    } else {
      for (const Rank rank : ranks_in(first)) {
        act(rank, words_.at(1));
        drain(rank);
      }
    }
  }

  void pass(Duration span) {
    const Duration turn = std::max<Duration>(kTurn, span / 10);
    for (const Time end = now + span; now < end && !opinion.verdict;) {
      now = std::min(end, now + turn);
      for (RankFacts& rank : facts) {
        rank.sampled_at = now;
        rank.measured = true;
        rank.last_progress = rank.working ? now : rank.last_progress;
      }
      opinion = examine();
    }
  }

  // Records that refer to a call mean the thread's last.
  void act(Rank rank, const std::string& verb) {
    const pid_t thread = thread_id(rank, value("thread"));
    Record record{.unwinding = has("unwinding"),
                  .group = GroupId{static_cast<std::uint32_t>(value("in") + 1)},
                  .call = {.root = value("root")},
                  .site = {1, static_cast<std::uint32_t>(value("line", 10))},
                  .subject = last_call_[thread],
                  .thread = thread,
                  .timeout_ms = static_cast<std::uint32_t>(value("timeout") * 1000)};
    const auto note = [&](std::initializer_list<Type> kinds) {
      for (const Type kind : kinds) {
        record.kind = kind;
        write(rank, record);
      }
    };
    if (verb == "waits") {
      note({Type::wait_began});
    } else if (verb == "wakes") {
      note({Type::wait_ended});
    } else if (verb == "fails") {
      note({Type::wait_ended, Type::wait_failed});
    } else if (verb == "expires") {
      note({Type::timed_out, Type::wait_ended, Type::wait_failed});
    } else if (verb == "takes_future") {
      note({Type::future_taken});
    } else if (verb == "lags" || verb == "breaks" || verb == "times_out") {
      const Serial subject = record.subject;
      record = last_record_[thread];
      record.subject = subject;
      note({verb == "lags"     ? Type::unfinished
            : verb == "breaks" ? Type::device_error
                               : Type::device_timed_out});
    } else if (verb == "catches_up") {
      note({Type::caught_up});
    } else if (verb == "withdraws") {
      note({Type::withdrawn});
    } else if (verb == "received") {
      note({Type::received, Type::wait_ended});
    } else if (verb == "destroys") {
      note({Type::closed});
    } else if (verb == "exits") {
      record.at_exit = true;
      note({Type::exiting, Type::closed});
      end(rank, value("status"));
    } else if (verb == "dies") {
      end(rank, std::nullopt, value("signal"));
    } else if (verb == "raises") {
      raise(rank, has("first") ? Cause::own_before_echo : Cause::own, "ValueError", "bad batch\nand more");
    } else if (verb == "echoes") {
      raise(rank, Cause::echo, "DistBackendError", "a call failed");
    } else if (verb == "works" || verb == "idles") {
      facts[rank].working = verb == "works";
    } else {
      Record made = last_record_[thread] = call(record, verb);
      made.blocking |= has("device");  // a device's waits are out of sight
      record.subject = last_call_[thread] = write(rank, made);
      if (!has("async") && !has("device") && value("gradients") == 0) {
        note({Type::wait_began});
      }
    }
  }

  [[nodiscard]] Record call(Record record, const std::string& operation) const {
    journal::Call& made = record.call;
    const auto of_job = kJobCalls.find(operation);
    made.op = of_job == kJobCalls.end() ? named(operation, Op::new_group) : of_job->second;
    record.in_step = has("in_step");
    if (const auto size = words_.size() > 2 ? words_[2].find('[') : std::string::npos;
        size != std::string::npos) {
      made.dtype = named(words_[2].substr(0, size), journal::DType::bytes);
      made.count = std::stoi(words_[2].substr(size + 1));
    }
    made.reduce = has("max") ? journal::ReduceOp::max : journal::ReduceOp::none;
    made.uneven = has("uneven");
    made.parts =
        value("tag", value("parts")) | (made.point_to_point() && has("device") ? journal::kDeviceMessage : 0);
    record.lane = has("device") ? Lane::device : Lane::cpu;
    record.lane = made.op == Op::init_process_group || made.op == Op::new_group ? Lane::setup : record.lane;
    record.blocking = !has("async") && record.lane != Lane::setup;
    record.backward_passes = value("gradients");
    using journal::Origin;
    record.origin = record.backward_passes != 0 ? Origin::ddp_gradients : Origin::user;
    for (const auto& [word, origin] : {std::pair("metric", Origin::metric), std::pair("fsdp", Origin::fsdp),
                                       std::pair("pipeline", Origin::pipeline)}) {
      record.origin = has(word) ? origin : record.origin;
    }
    return record;
  }

  template <typename Enum>
  static Enum named(const std::string& name, Enum last) {
    for (int index = 0; index <= static_cast<int>(last); ++index) {
      if (journal::name_of(static_cast<Enum>(index)) == name) {
        return static_cast<Enum>(index);
      }
    }
    throw std::invalid_argument("unknown word in a scenario: " + name);
  }

  std::vector<std::string> words_;
  std::map<pid_t, Serial> last_call_;
  std::map<pid_t, Record> last_record_;
  std::uint32_t groups_ = 0;
};

inline std::string play(int size, const std::string& script) { return Scenario(size).play(script); }

inline std::string hint(int size, const std::string& script) {
  Scenario job(size);
  job.play(script + "; +1s");
  return job.said().hint;
}

inline bool contains(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

}  // namespace instep::judge
