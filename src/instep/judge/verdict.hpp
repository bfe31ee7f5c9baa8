// What the judge concludes, and how that reads.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "instep/judge/facts.hpp"

namespace instep::judge {

enum class Kind { mismatch, left, exception, killed, stalled, absent };

struct RankLine {
  Rank rank = 0;
  std::string doing;
  std::string file;  // empty where the line is unknown
  int line = 0;
};

struct Verdict {
  Kind kind = Kind::mismatch;
  std::vector<Rank> culprits;
  std::string summary;
  std::string hint;  // lines, or empty
  std::vector<RankLine> ranks;
};

std::string_view name_of(Kind kind);

// Such as "rank 1", "ranks 0 and 1" or "ranks 0-3, 7 and 9". Long lists are cut.
std::string name_ranks(const std::vector<Rank>& ranks);

// Users' text, made safe for a terminal and cut to `width` characters.
std::string printable(std::string_view text, std::size_t width);

// Gives a file's name as it is to be shown, and the text of one of its lines.
using SourceLookup = std::function<std::pair<std::string, std::string>(const std::string& file, int line)>;

// At most 25 lines, for any number of ranks.
std::string format(const Verdict& verdict, const SourceLookup& source, const std::string& footer);

}  // namespace instep::judge
