// What the hosts of a large job report before and after a fault. Each rank has three threads of 40 frames.
#pragma once

#include "cluster/modelled_job.hpp"

namespace instep::cluster {

enum class ModelledFault : std::uint8_t {
  mismatch,  // the last rank calls barrier, and all others all_reduce
  killed,    // all others wait for the last rank
  left,      // half of the ranks have exited
  cycle,     // half of the ranks wait in the default group, and half in another group of all
};

class ModelledRanks {
 public:
  ModelledRanks(Shape shape, ModelledFault fault) : shape_(shape), fault_(fault) {}

  Report operator()(const ModelledHost& host, const Probe& probe, Time now) const {
    const WorldProbe question = probe.worlds.size() > 1 ? probe.worlds[1] : WorldProbe{1};
    WorldReport world{.world = 1, .active_at = std::min(now, fault_at)};
    if (now < fault_at) {
      world.digests = {{kHealthyStream, static_cast<std::uint32_t>(size()), each(), 100, 0, 0, now}};
    } else {
      add_fault({host.place * shape_.ranks_per_host, shape_.ranks_per_host}, question, world, now);
    }
    return {probe.generation, {{.world = kLaunch, .testimony = Testimony{}}, std::move(world)}};
  }

  Time fault_at = os::kNever;

 private:
  static constexpr StreamKey kHealthyStream = 9;
  static constexpr pid_t kPid = 1000;

  [[nodiscard]] int size() const { return shape_.hosts * shape_.ranks_per_host; }
  [[nodiscard]] std::uint32_t each() const { return shape_.ranks_per_host; }

  [[nodiscard]] std::optional<judge::Ending> ending_of(Rank rank) const {
    if (fault_ == ModelledFault::killed && rank == size() - 1) {
      return judge::Ending{fault_at, std::nullopt, SIGKILL};
    }
    return fault_ == ModelledFault::left && rank >= size() / 2 ? std::optional(judge::Ending{fault_at, 0})
                                                               : std::nullopt;
  }

  void add_fault(Span here, const WorldProbe& question, WorldReport& world, Time now) const {
    Testimony testimony{.groups = {{.key = 0, .members = {{0, size(), 1}}, .timeout = 30min},
                                   {.key = 1, .name = "1", .members = {{0, size(), 1}}, .timeout = 30min}}};
    std::map<StreamKey, Digest> digests;
    const bool compares = std::ranges::any_of(question.advances, &Advance::compare);
    for (Rank rank = here.first; rank < here.end(); ++rank) {
      const std::optional<judge::Ending> ending = ending_of(rank);
      if (question.testify) {
        testimony.ranks.push_back({facts_of(ending, now), true});
      }
      if (ending) {
        ++world.incidents;
        continue;
      }
      const bool odd = fault_ == ModelledFault::mismatch && rank == size() - 1;
      const StreamKey group = fault_ == ModelledFault::cycle && rank >= size() / 2 ? 1 : 0;
      Digest& digest =
          digests.try_emplace(group, Digest{group, static_cast<std::uint32_t>(size()), 0, 1, 0, 0, fault_at})
              .first->second;
      ++digest.present;
      digest.sum = digest.lenient_sum = odd && compares ? 1 : 0;
      const journal::Record call{.blocking = true,
                                 .call = {.op = odd ? journal::Op::barrier : journal::Op::all_reduce},
                                 .site = {1, 21},
                                 .thread = kPid};
      testimony.groups[group].open.push_back({rank, {}, call, fault_at});
      testimony.groups[group].waits.push_back(
          {rank, {{.kind = journal::Record::Kind::wait_began, .thread = kPid}, fault_at}});
    }
    for (const auto& [key, digest] : digests) {
      world.digests.push_back(digest);
    }
    world.testimony = question.testify ? std::optional(std::move(testimony)) : std::nullopt;
  }

  static judge::RankFacts facts_of(const std::optional<judge::Ending>& ending, Time now) {
    judge::RankFacts facts{.pid = kPid,
                           .launched = true,
                           .interpreter = {.library_folders = {"/usr/lib/python3/"}},
                           .files = {"/home/user/project/train.py"},
                           .ending = ending,
                           .sampled_at = now};
    for (pid_t thread = kPid; thread < kPid + 3 && !ending; ++thread) {
      facts.threads.push_back({thread, {{"/usr/lib/python3/threading.py", "wait", 1}}, true});
      for (int depth = 1; depth < 40; ++depth) {
        facts.threads.back().stack.push_back(
            {"/usr/lib/python3/site-packages/torch/module_" + std::to_string(depth) + ".py",
             "function_" + std::to_string(depth), depth});
      }
    }
    return facts;
  }

  Shape shape_;
  ModelledFault fault_;
};

struct ModelledOutcome {
  std::optional<judge::Verdict> verdict;  // as the last host has it
  Duration time_to_verdict{};             // until all hosts have it
  Duration work{};                        // the coordinator's, in that time
  Duration work_at_rest{};                // in a second of a healthy job
};

inline ModelledOutcome model_fault(Shape shape, ModelledFault fault, bool work_counts) {
  ModelledJob job(shape.hosts, shape.hosts, shape.ranks_per_host);
  ModelledRanks ranks(shape, fault);
  job.report = [&](const ModelledHost& host, const Probe& probe) { return ranks(host, probe, job.now); };
  job.restarts = job.keeps_letters = false;
  job.work_counts = work_counts;
  job.add(shape.hosts);
  job.run_for(3s);
  job.work = {};
  job.run_for(1s);
  ModelledOutcome outcome{.work_at_rest = std::exchange(job.work, {})};
  ranks.fault_at = job.now;
  while (!job.hosts.back().ruled_at && job.now - ranks.fault_at < 60s) {
    job.run_for(10ms);
  }
  if (job.hosts.back().ruled_at) {
    outcome.verdict = job.hosts.back().heard<Ruling>().at(0).verdict;
  }
  // A supervisor reads its journals once a turn.
  outcome.time_to_verdict = job.now - ranks.fault_at + ModelledJob::kTurn;
  outcome.work = job.work;
  return outcome;
}

}  // namespace instep::cluster
