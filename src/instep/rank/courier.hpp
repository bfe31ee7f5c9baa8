// Carries what a rank shows its team to the other hosts, and puts what its counterparts show where the ranks
// of this host look for it. So every host hears every rank, and no rank speaks for another.
//
// Its threads never need the main thread or the GIL, which may be held up in a collective.
#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "instep/rank/wire.hpp"
#include "instep/step/far_shelves.hpp"
#include "instep/step/page_news.hpp"

namespace instep::rank {

class Courier {
 public:
  // What a counterpart has passed to a collective of the team.
  struct Parcel {
    journal::Op op{};
    std::string data;
  };

  // `ring` wakes the ranks of this host.
  Courier(std::unique_ptr<Wire> wire, step::Board board, journal::Rank rank, int ranks_per_host,
          std::function<void()> ring);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier() { close(false); }

  void close(bool flush);

  // See `Herald`. A change to the rank's page or stance must be followed by `tell`.
  void begin(step::Number step);
  void tell(bool asks = false);

  // Every rank adds the same shelves in the same order. Returns their number.
  std::uint32_t add_shelves(const std::shared_ptr<step::FarShelves>& shelves);
  // Unless it goes `at_once`, the record travels with the next message.
  void send_record(std::uint32_t shelves, std::string_view packed, bool at_once);

  // Hosts that are not among the `receivers` get an empty parcel. Nothing stands for all.
  void send_parcel(journal::Op op, std::string_view data, const std::optional<std::vector<int>>& receivers);
  // One for each host, if all have come. That of this host is empty.
  std::optional<std::vector<Parcel>> take_parcels();

  // A counterpart whose connection has ended: with its next parcel still to come, or before `time`.
  [[nodiscard]] std::optional<journal::Rank> gone_without_parcel();
  [[nodiscard]] std::optional<journal::Rank> gone_before(os::Time time);

  // How often this rank has sent to its counterparts.
  [[nodiscard]] std::uint64_t messages();

 private:
  struct Counterpart {
    std::deque<Parcel> parcels;
    os::Time gone_at = os::kNever;
  };

  [[nodiscard]] journal::Rank rank_on(int host) const { return host * ranks_per_host_ + place_; }
  void send_outbox();
  void watch();
  void listen(int host);
  void deliver(int host, std::string_view message);

  std::unique_ptr<Wire> wire_;
  step::Board board_;
  int ranks_per_host_;
  journal::Rank place_;
  std::vector<int> other_hosts_;
  std::function<void()> ring_;
  std::vector<std::thread> threads_;

  std::mutex sending_;  // for the four below
  step::Herald herald_;
  std::string outbox_;
  std::uint64_t messages_ = 0;
  std::atomic<bool> closed_ = false;

  std::mutex receiving_;  // for the two below
  std::vector<Counterpart> counterparts_;
  std::vector<std::weak_ptr<step::FarShelves>> shelves_;
};

}  // namespace instep::rank
