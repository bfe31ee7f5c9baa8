// What the judge concludes, and how that reads.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "instep/judge/facts.hpp"

namespace instep::judge {

enum class Kind { mismatch, left, exception, killed, stalled, absent, unreachable };

struct RankLine {
  Rank rank = 0;
  std::string doing;
  std::string file;  // empty where the line is unknown
  int line = 0;
  std::string host;  // empty in a job on one host
};

struct Verdict {
  Kind kind = Kind::mismatch;
  std::vector<Rank> culprits;
  std::string summary;
  std::string hint;  // lines, or empty
  std::vector<RankLine> ranks;
};

// What `instep explain` shows of a rank.
struct RankDetail {
  Rank rank = 0;
  pid_t pid = 0;
  std::string traceback;
  std::vector<ThreadFacts> threads;
  std::vector<ThreadFacts> children;
};

inline RankDetail detail_of(Rank rank, const RankFacts& facts) {
  return {rank, facts.pid, facts.raised ? facts.raised->traceback : "", facts.threads, facts.children};
}

std::string_view name_of(Kind kind);
// Such as "3 s" or "10 min".
std::string describe(Duration duration);

// Such as "a, b and c", or "a, b and 7 more" past `most` names.
std::string name_some(std::vector<std::string> names, std::size_t most);

// Such as "rank 1", "ranks 0 and 1" or "ranks 0-3, 7 and 9". Long lists are cut.
std::string name_ranks(const std::vector<Rank>& ranks);

// Users' text, made safe for a terminal and cut to `width` characters.
std::string printable(std::string_view text, std::size_t width);

// Gives a file's name as it is to be shown, and the text of one of its lines.
using SourceLookup = std::function<std::pair<std::string, std::string>(const std::string& file, int line)>;

// At most 25 lines, for any number of ranks.
std::string format(const Verdict& verdict, const SourceLookup& source, const std::string& footer);

}  // namespace instep::judge
