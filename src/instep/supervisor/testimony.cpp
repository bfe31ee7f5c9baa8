#include "instep/supervisor/testimony.hpp"

#include "instep/cluster/witness.hpp"

namespace instep::supervisor {
namespace {

// A rank may move while it is sampled, and then its stack belongs with its newer records.
void refresh(const std::vector<std::shared_ptr<Process>>& processes, Registry& registry, os::Time now) {
  for (const auto& process : processes) {
    if (process) {
      process->sample(now, registry.alive);
      process->drain(now);
    }
  }
}

// A rank may fail before it has made a group, or after it has left it.
cluster::WorldReport answer_for_launch(const cluster::WorldProbe& probe, Registry& registry, os::Time now) {
  cluster::WorldReport report{.world = cluster::kLaunch};
  if (probe.testify) {
    refresh(registry.launched, registry, now);
    report.testimony.emplace();
  }
  for (const auto& process : registry.launched) {
    const judge::RankFacts& facts = process->facts;
    report.incidents += (facts.raised ? 1 : 0) + (facts.ending && facts.ending->status != 0 ? 1 : 0);
    if (probe.testify) {
      report.testimony->ranks.push_back({facts});
    }
  }
  return report;
}

}  // namespace

cluster::Report answer_probe(const cluster::Probe& probe, const Settings& settings, Registry& registry,
                             os::Time now) {
  std::map<cluster::WorldKey, cluster::WorldProbe> asked;
  for (const auto& world : registry.worlds) {
    if (world->is_shared() && !world->retired) {
      asked[world->key] = {world->key};  // the coordinator may have yet to hear of it
    }
  }
  for (const cluster::WorldProbe& world : probe.worlds) {
    asked[world.world] = world;
  }
  cluster::Report report{probe.generation};
  for (const auto& [key, question] : asked) {
    if (key == cluster::kLaunch) {
      report.worlds.push_back(answer_for_launch(question, registry, now));
      continue;
    }
    World& world = *registry.shared_world(key);
    world.retired = question.retire;
    if (question.testify) {
      refresh(world.processes(), registry, now);
    }
    cluster::WorldReport& answer = report.worlds.emplace_back(world.answer(question, now));
    if (question.testify && settings.may_restart_steps()) {
      answer.step_timeout = registry.jobs.step_timeout(world.processes());
    }
  }
  return report;
}

}  // namespace instep::supervisor
