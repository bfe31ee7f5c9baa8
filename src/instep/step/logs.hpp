// The calls that all ranks have announced in one step, as far as one rank has read them.
#pragma once

#include <map>
#include <vector>

#include "instep/step/board.hpp"
#include "instep/step/notice.hpp"

namespace instep::step {

class Logs {
 public:
  struct Entry {
    Source source;
    std::string_view description;  // lies on the board
  };
  using ByRank = std::map<Rank, std::vector<Entry>>;

  static void write(Page& page, const Notice& notice, std::string_view description);

  void clear();
  // Takes in what is new in a rank's log.
  void read(Rank rank, std::string_view log);

  [[nodiscard]] const std::map<Channel, ByRank>& channels() const { return channels_; }
  [[nodiscard]] std::size_t count(const Channel& channel, Rank rank) const;
  // No log says which send such a recv has met.
  [[nodiscard]] bool has_recv_from_any_rank() const { return has_recv_from_any_rank_; }

 private:
  std::map<Channel, ByRank> channels_;
  std::map<Rank, std::size_t> bytes_read_;
  bool has_recv_from_any_rank_ = false;
};

}  // namespace instep::step
