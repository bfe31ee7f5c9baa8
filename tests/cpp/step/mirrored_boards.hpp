// The boards of a world's hosts, and the news that is on its way between them. It stands in for the couriers.
#pragma once

#include <deque>
#include <vector>

#include "instep/step/page_news.hpp"

namespace instep::step {

class MirroredBoards {
 public:
  MirroredBoards(int ranks, int ranks_per_host) : per_host_(ranks_per_host), hosts_(ranks / ranks_per_host) {
    for (int host = 0; host < hosts_; ++host) {
      memory_.emplace_back(os::create_shared_memory("board", Board::bytes_for(ranks)));
      boards_.emplace_back(memory_.back().data(), ranks);
    }
    for (Rank rank = 0; rank < ranks; ++rank) {
      senders_.push_back({Herald(board_of(rank), rank), std::vector<std::deque<std::string>>(hosts_)});
    }
  }

  [[nodiscard]] int hosts() const { return hosts_; }
  [[nodiscard]] int host_of(Rank rank) const { return rank / per_host_; }
  // As `Commit` takes it.
  [[nodiscard]] int ranks_per_host() const { return hosts_ > 1 ? per_host_ : 0; }
  [[nodiscard]] Board board_of(Rank rank) const { return boards_[host_of(rank)]; }
  [[nodiscard]] int messages_of(Rank rank) const { return senders_[rank].messages; }

  void begin(Rank rank, Number step) { senders_[rank].herald.begin(step); }

  // Returns whether there was news.
  bool tell(Rank rank, bool asks = false) {
    Sender& sender = senders_[rank];
    const std::optional<News> news = hosts_ > 1 ? sender.herald.news(asks) : std::nullopt;
    if (!news) {
      return false;
    }
    ++sender.messages;
    for (int host = 0; host < hosts_; ++host) {
      if (host != host_of(rank)) {
        sender.in_flight[host].push_back(news->bytes);
      }
    }
    sound_alarm(host_of(rank), news->alarming);
    return true;
  }

  // The rank's second thread, which only an alarm wakes.
  bool watch(Rank rank) { return std::exchange(senders_[rank].alarmed, false) && tell(rank); }

  bool deliver(Rank sender, int host) {
    std::deque<std::string>& queue = senders_[sender].in_flight[host];
    if (queue.empty() || (host == cut_off_) != (host_of(sender) == cut_off_)) {
      return false;
    }
    sound_alarm(host, take_in(boards_[host], sender, queue.front()));
    queue.pop_front();
    return true;
  }

  // From now on nothing reaches or leaves the host.
  void cut_off(int host) { cut_off_ = host; }

 private:
  struct Sender {
    Herald herald;
    std::vector<std::deque<std::string>> in_flight;  // to each host
    int messages = 0;
    bool alarmed = false;
  };

  void sound_alarm(int host, bool alarming) {
    for (Rank rank = host * per_host_; rank < (host + 1) * per_host_; ++rank) {
      senders_[rank].alarmed |= alarming;
    }
  }

  int per_host_;
  int hosts_;
  int cut_off_ = -1;
  std::vector<os::Mapping> memory_;
  std::vector<Board> boards_;
  std::vector<Sender> senders_;
};

}  // namespace instep::step
