// One moment of a world, arranged for the judge's rules: who waits for whom, and what each rank is doing.
#pragma once

#include "instep/judge/judge.hpp"
#include "instep/judge/rank_list.hpp"

namespace instep::judge {

// A rank that destroys its group in a `finally` block gets this long to show its exception.
inline constexpr std::chrono::milliseconds kUnwindingGrace{2000};

// A thread that needs a call to finish.
struct Need {
  Rank rank = 0;
  const Group* group = nullptr;
  const Entry* entry = nullptr;  // null if all ranks have made the call, or the journal is full
  RankList missing;
  Time since;
  journal::Site site;
  std::int32_t thread = 0;
  std::optional<Duration> timeout;  // that the user set, and the program may catch
  bool asleep = false;              // known to be; otherwise the thread may still be running ahead
  bool failed = false;              // its wait has raised
  bool draining = false;            // it only wants to destroy the group
  bool journal_full = false;
  bool on_device = false;  // the rank has seen that its device does not finish the call

  [[nodiscard]] bool any_one_will_do() const {
    return entry != nullptr && !on_device && entry->record.call.op == journal::Op::recv &&
           entry->source == journal::kAnyRank;
  }
  [[nodiscard]] bool is_message() const { return entry != nullptr && entry->record.call.point_to_point(); }
};

// Whether the need is older than all that came before it under this key.
template <typename Key>
bool is_oldest(std::map<Key, Time>& oldest, const Key& key, const Need& need) {
  const auto [known, is_new] = oldest.try_emplace(key, need.since);
  return std::exchange(known->second, std::min(known->second, need.since)) > need.since || is_new;
}

// A verdict, and from when it may be given.
struct Finding {
  Verdict verdict;
  Time ripe_at;
};

// Which ranks and calls a rule considers.
enum class Among : std::uint8_t {
  causes,  // not those that may only be reacting to another rank's fault
  all,
};

class Scene {
 public:
  Scene(const Ledger& of, std::span<const RankFacts* const> known, Time at);
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;

  [[nodiscard]] const RankFacts* facts(Rank rank) const { return ranks[rank]; }
  [[nodiscard]] bool ended(Rank rank) const { return facts(rank) != nullptr && facts(rank)->ending; }
  [[nodiscard]] bool echoed(Rank rank) const;
  // Whatever has become of the rank may be the effect of another's fault.
  [[nodiscard]] bool reacts(Rank rank) const;
  // When the rank became unable to make a call in the group, if it has.
  [[nodiscard]] std::optional<Time> departure(const Group& group, Rank rank) const;
  // False once the wait has raised, or its rank has gone on without the call.
  [[nodiscard]] bool stands(const Need& need) const;
  [[nodiscard]] const std::vector<const Need*>& needs_of(Rank rank) const { return needs_by_rank_[rank]; }
  [[nodiscard]] const Need* first_need(Rank rank) const;
  [[nodiscard]] const ThreadFacts* thread(Rank rank, std::int32_t id) const;
  [[nodiscard]] bool working(Rank rank) const;
  // The members that have not joined on this host. They may be on another, with their calls out of sight.
  [[nodiscard]] const std::vector<Rank>& unjoined(const Group& group) const;
  // As `Group::missing_for`, with one list for all who have made a collective.
  [[nodiscard]] RankList missing_for(const Group& group, const Entry& entry) const;

  // Such as "default group", or "group of ranks 1 and 2".
  [[nodiscard]] std::string name(const Group& group) const;
  [[nodiscard]] RankLine line_at(Rank rank, std::string doing, journal::Site site) const;
  [[nodiscard]] RankLine line_in(Rank rank, std::string doing, const ThreadFacts* thread) const;
  [[nodiscard]] RankLine line_of(const Entry& entry, const std::vector<Rank>& members) const;
  [[nodiscard]] RankLine line_of_ending(Rank rank, const RankFacts& rank_facts) const;
  // A line for each rank: the one in `given`, or else what the rank is doing.
  [[nodiscard]] std::vector<RankLine> lines(const std::vector<RankLine>& given = {}) const;

  const Ledger& ledger;
  std::span<const RankFacts* const> ranks;
  Time now;
  std::vector<Need> needs;  // those of sleeping threads first

 private:
  using Calls = std::map<std::pair<Rank, Serial>, const Entry*>;

  [[nodiscard]] Calls awaited_calls() const;
  void add_waits(Rank rank, const Calls& calls);
  void add_unseen_waits(const Group& group);
  void add_unfinished_calls(const Group& group);
  [[nodiscard]] RankLine line_of(const Need& need) const;
  [[nodiscard]] RankLine line_of(Rank rank) const;

  std::vector<std::vector<const Need*>> needs_by_rank_;
  mutable std::map<const Group*, std::vector<Rank>> unjoined_;
  mutable std::map<std::pair<const Group::Lane*, std::uint64_t>, RankList> missing_;
  Time first_ending_ = Time::max();
};

const Closing* closing_of(const Group& group, Rank rank);
// By a signal with which parents end their workers, or in a way that nobody saw.
bool dismissed(const RankFacts& facts);
bool has_frame(const ThreadFacts& thread, std::string_view file_end, std::string_view function = "");
// Such as "killed by SIGKILL", "exited with status 3" or "vanished".
std::string describe(const Ending& ending, bool noted_exit);
// The ranks outside the largest camp, if the `unheard` ranks could not change which that is.
std::vector<Rank> minority_of(const std::vector<std::vector<Rank>>& camps, std::size_t unheard = 0);
// Picks the word for one rank or for several.
inline std::string agree(const std::vector<Rank>& ranks, const char* one, const char* several) {
  return name_ranks(ranks) + " " + (ranks.size() == 1 ? one : several);
}

// The rules, each in its own file.
std::optional<Finding> find_mismatch(const Scene& scene, Among among);
std::optional<Finding> find_failure(const Scene& scene, Among among);
std::optional<Finding> find_departure(const Scene& scene, Among among);
std::optional<Finding> find_device_error(const Scene& scene);
std::optional<Finding> find_cause_of_echo(const Scene& scene);

struct Cycle {
  Finding finding;
  bool proof = false;
  bool suspicious = false;  // worth a notice at once
};
std::optional<Cycle> find_cycle(const Scene& scene);
void find_stall(const Scene& scene, const Policy& policy, const std::optional<Cycle>& cycle,
                Opinion& opinion);

}  // namespace instep::judge
