// Takes one rank through a group's collectives, in the order in which it made them. It never blocks.
#pragma once

#include "instep/collective/requests.hpp"
#include "instep/os/clock.hpp"

namespace instep::collective {

class Rounds {
 public:
  Rounds(const Segment& segment, Rank rank) : segment_(segment), rank_(rank) {}

  void add(Request& request) { queue_.push(request); }
  [[nodiscard]] bool idle() const { return queue_.empty(); }

  // Does at most one round of work, and says whether it did any. What ends goes to `ended`.
  bool advance(RequestQueue& ended);

  // For a caller that is about to sleep: starts or checks the waiting call's timeout, and says when to wake.
  // The next `advance` fails a call that has timed out.
  os::Time keep_time();

  void fail_all(Cause cause, RequestQueue& ended);

 private:
  bool prepare(Request& request);
  bool stage(Request& request);
  bool consume(Request& request, RequestQueue& ended);
  bool all_published(const Request& request);
  void check_peers();
  [[nodiscard]] bool published(Rank rank) const;

  const Segment& segment_;
  Rank rank_;
  RequestQueue queue_;
  Cause failed_;  // for good, since the ranks' rounds no longer line up

  // The step in hand. Its rounds are counted from `first_round_`.
  std::size_t step_ = 0;
  std::uint32_t first_round_ = 0;
  std::uint32_t rounds_ = 0;
  std::uint32_t staged_ = 0;
  std::uint32_t consumed_ = 0;
  Rank arrived_ = 0;  // all lower ranks have published the awaited round
  std::uint64_t balance_ = 0;
  os::Time deadline_ = os::kNever;
};

}  // namespace instep::collective
