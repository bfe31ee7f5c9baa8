// Finds the faults that make no noise in what ranks show of themselves, and warns once of each kind.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "instep/judge/verdict.hpp"

namespace instep::judge {

struct Sighting {
  enum class Kind : std::uint8_t { replica, repeated_order };

  Kind kind = Kind::replica;
  Rank rank = 0;
  std::string file;
  int line = 0;
  // Replicas that are seen on one occasion should be equal.
  std::uint64_t occasion = 0;
  std::uint64_t updates = 0;
  std::vector<std::string> names;    // of the parameters
  std::vector<journal::Mark> marks;  // one for each, at one moment after another
  auto fields() { return std::tie(kind, rank, file, line, occasion, updates, names, marks); }
};

class Lookout {
 public:
  struct Outcome {
    bool is_news = false;  // to a lookout that has had all earlier news
    std::optional<Verdict> warning;
  };

  Outcome add(const Sighting& sighting);

 private:
  Outcome compare(const Sighting& sighting);

  std::map<std::uint64_t, Sighting> first_;  // on each recent occasion
  std::deque<std::uint64_t> occasions_;      // the oldest first
  std::set<Sighting::Kind> warned_;
};

}  // namespace instep::judge
