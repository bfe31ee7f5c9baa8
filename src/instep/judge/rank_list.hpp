// Ranks that many waits have in common. Copies share one list, so a rule can deal with each list once, and
// its work does not grow with the square of the world's size.
#pragma once

#include <memory>
#include <vector>

#include "instep/journal/call.hpp"

namespace instep::judge {

class RankList {
 public:
  using Ranks = std::vector<journal::Rank>;
  // Equal for copies, and for empty lists.
  using Identity = const Ranks*;

  RankList() = default;
  RankList(Ranks ranks)  // NOLINT(*-explicit-constructor)
      : ranks_(ranks.empty() ? nullptr : std::make_shared<const Ranks>(std::move(ranks))) {}

  [[nodiscard]] const Ranks& all() const { return ranks_ ? *ranks_ : kNone; }
  [[nodiscard]] Identity identity() const { return ranks_.get(); }
  [[nodiscard]] auto begin() const { return all().begin(); }
  [[nodiscard]] auto end() const { return all().end(); }
  [[nodiscard]] std::size_t size() const { return all().size(); }
  [[nodiscard]] bool empty() const { return !ranks_; }

 private:
  static inline const Ranks kNone;

  std::shared_ptr<const Ranks> ranks_;
};

}  // namespace instep::judge
