// Adds up the hosts' digests of one world, round after round. Calls that match are settled, and where some
// do not, their range is halved until the details will show them.
#pragma once

#include <unordered_map>

#include "instep/cluster/testimony.hpp"

namespace instep::cluster {

class Comparison {
 public:
  // For each host, once a round.
  void add(const std::vector<Digest>& digests);
  void end_round(Time began);
  // For the host that gave these digests in the last round.
  [[nodiscard]] std::vector<Advance> advances_for(const std::vector<Digest>& digests) const;

  // The details of the round that has ended showed no fault, so what differed in them is allowed to.
  void pardon();

  // The next round's details will show a difference.
  [[nodiscard]] bool has_difference() const { return has_difference_; }
  [[nodiscard]] bool is_searching() const { return is_searching_; }
  // There are calls that all parties have made, and that the last round's details may not have shown.
  [[nodiscard]] bool has_backlog() const { return has_backlog_; }
  // The youngest call of some age that a party has yet to make.
  [[nodiscard]] std::optional<Time> waiting_since() const { return waiting_since_; }

 private:
  struct Stream {
    Digest total;
    Advance next;
    std::uint32_t suspect = 0;  // so many of the oldest calls hold a difference
    bool shown = false;         // it was within the details of the round that has ended
  };

  void step(Stream& stream, Time began);

  std::unordered_map<StreamKey, Stream> streams_;
  std::set<StreamKey> lenient_;  // outlasts a stream's idle rounds
  bool has_difference_ = false;
  bool is_searching_ = false;
  bool has_backlog_ = false;
  std::optional<Time> waiting_since_;
};

}  // namespace instep::cluster
