// One rank's sends and receives in a group. It never blocks.
//
// A sender offers a message; the receiver accepts it once it has a matching recv; then the data flows. So
// a send finishes only when its recv is posted, as on Gloo, and a script does not depend on buffering.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "instep/collective/channel.hpp"
#include "instep/collective/requests.hpp"

namespace instep::collective {

class Messages {
 public:
  Messages(const Segment& segment, Rank rank);

  void add(Request& request);
  [[nodiscard]] bool idle() const { return pending_ == 0; }

  // Moves a bounded amount of data, and says whether it did anything. What ends goes to `ended`.
  bool advance(RequestQueue& ended);

  void fail_all(Cause cause, RequestQueue& ended);

 private:
  struct Transfer {
    Request* request;
    std::uint64_t message;
    std::size_t bytes;
    std::size_t moved = 0;
  };
  struct Offer {
    Rank sender;
    Frame frame;
  };
  struct Peer {
    Channel out;
    Channel in;
    std::deque<Frame> unsent;  // offers and accepts that found the ring full
    std::unordered_map<std::uint64_t, Request*> offered;
    std::deque<Transfer> sending;    // in the order in which they were accepted
    std::deque<Transfer> receiving;  // likewise
  };

  bool read_from(Rank rank, RequestQueue& ended);
  bool write_to(Peer& peer, RequestQueue& ended);
  void accept(Request& request, const Offer& offer);
  void end(Request& request, Cause cause, RequestQueue& ended);
  void fail_peer(Rank rank, Cause cause, RequestQueue& ended);

  const Segment& segment_;
  Rank rank_;
  std::vector<Peer> peers_;   // made on first use
  RequestQueue posted_;       // receives with no offer yet
  RequestQueue refused_;      // receives too small for their message
  std::deque<Offer> offers_;  // offers with no receive yet
  std::uint64_t next_message_ = 0;
  std::size_t pending_ = 0;
};

}  // namespace instep::collective
