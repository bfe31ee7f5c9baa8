#include "instep/supervisor/placement.hpp"

namespace instep::supervisor {

void Placement::name_hosts(judge::Verdict& verdict) const {
  for (judge::RankLine& line : verdict.ranks) {
    line.host = line.rank < size() ? plan.hosts[line.rank / ranks_per_host] : "";
  }
}

void Placement::apply(Command& command, judge::Rank local_rank) const {
  const judge::Rank rank = here().first + local_rank;
  const std::initializer_list<std::pair<const char*, std::uint64_t>> numbers = {
      {"RANK", rank},
      {"ROLE_RANK", rank},
      {"WORLD_SIZE", size()},
      {"ROLE_WORLD_SIZE", size()},
      {"GROUP_RANK", plan.place},
      {"GROUP_WORLD_SIZE", plan.hosts.size()},
      {"TORCHELASTIC_RESTART_COUNT", plan.restarts},
      {"_INSTEP_GENERATION", plan.generation},
      {"_INSTEP_LAUNCH", journal::digest(plan.seed, journal::kMaxWorldSize)},
      // A rank's first seeds outlive its host.
      {"_INSTEP_SEED", journal::digest(plan.seed, rank) >> 1U}};
  for (const auto& [name, number] : numbers) {
    command.set(name, std::to_string(number));
  }
  command.set("_INSTEP_RUN", plan.run_id);
  command.set("INSTEP_RUN_ID", plan.run_id);  // scripts name their outputs by it
  for (OutputRoute* route : {&command.out, &command.err}) {
    for (auto mark = route->prefix.find('\x01'); mark != std::string::npos;
         mark = route->prefix.find('\x01')) {
      route->prefix.replace(mark, 1, std::to_string(rank));
    }
  }
}

}  // namespace instep::supervisor
