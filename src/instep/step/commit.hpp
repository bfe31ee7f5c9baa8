// One rank's side of the protocol that commits a step on all ranks or on none. It never waits, and does no
// I/O: its caller does what `advise` says.
//
// A rank announces each call before it makes it. It then seals its page, with a vote or because it has
// failed. Matching votes from all ranks commit the step. Any rank may mark it lost instead, after which no
// call is announced, and each rank drains the calls that it lacks.
//
// Across hosts no one word can decide. There a rank that has voted marks the step only if the votes cannot
// match, so every board comes to the same decision, or to none.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "instep/step/logs.hpp"

namespace instep::step {

struct Wait {};
struct Committed {};
struct Lost {};  // for a rank that has voted, until it calls `fail`
// Make this call with zeros.
struct Drain {
  Channel channel;
  std::vector<std::string_view> descriptions;  // for each party; empty for one that drains as well
};
// The step is lost, and this rank has no more calls to drain.
struct Settled {
  enum class Fault : std::uint8_t {
    none,  // it gets its batch again
    failed,
    fewer_passes,  // than another rank, forward or backward
    fewer_updates,
    retracted,  // on all ranks: nobody has failed
  };
  Fault fault = Fault::none;
};
// The ranks' programs differ, so dropping a batch would not help.
struct Mismatch {
  std::optional<Channel> lacked;  // where a peer has made a call that this rank has not
  bool in_optimizers = false;
  bool in_history = false;
};
// The step is lost, and its calls cannot be drained.
struct Stuck {
  bool marked_here = false;
  bool by_recv_from_any_rank = false;  // otherwise a page is spoiled
};
using Advice = std::variant<Wait, Committed, Lost, Drain, Settled, Mismatch, Stuck>;

class Commit {
 public:
  // The world's ranks that are in a group, in its order. Empty unless this rank is one of them.
  using MembersOf = std::function<std::vector<Rank>(journal::GroupId)>;
  enum class Gate : std::uint8_t { wait, open, shut };

  // `ranks_per_host` is 0 where the world is on one host.
  Commit(Board board, Rank rank, MembersOf members_of, int ranks_per_host = 0)
      : board_(board),
        rank_(rank),
        ranks_per_host_(ranks_per_host),
        members_of_(std::move(members_of)),
        pages_(board.ranks()) {}

  // Only after the last step's advice was `Committed` or `Settled`.
  void begin();
  [[nodiscard]] Decision decision() const { return board_.decision(step_); }
  [[nodiscard]] bool sealed() const { return sealed_; }
  [[nodiscard]] bool has_called(journal::GroupId group) const;

  // False if the step is lost or sealed; the call must then not be made.
  [[nodiscard]] bool announce(const Notice& notice, std::string_view description);
  // Whether to make the gated call that was announced last.
  [[nodiscard]] Gate gate(const Channel& channel);
  // The place in its channel of the call that was announced last, from 0.
  [[nodiscard]] std::size_t last_in(const Channel& channel) const { return made(channel) - 1; }
  // For a call that has finished: whether a party has drained it, so that its result is worthless.
  [[nodiscard]] bool was_drained(const Channel& channel, std::size_t place);
  // For a call that was announced, and then may not have been made.
  void spoil() { page().spoil(); }

  // Adds to the coming vote. See `Vote`.
  void look_ahead(bool promises, bool retracts, std::uint64_t history);
  // For a step that this rank has just committed.
  [[nodiscard]] bool all_promise();

  // `block_ended` is false for a vote before the first update.
  void vote(std::uint32_t updates, std::uint64_t optimizers, bool block_ended);
  // Marks the step lost, unless it is decided. `own_fault` is false for what may be an echo.
  void fail(bool own_fault);
  // For a rank that has voted or failed.
  [[nodiscard]] Advice advise();

 private:
  [[nodiscard]] Page& page() const { return board_.page(rank_, step_); }
  [[nodiscard]] std::vector<Rank> parties_of(const Channel& channel) const;
  [[nodiscard]] std::size_t made(const Channel& channel) const;
  void read_pages();
  void read_logs();
  void mark_lost() { marked_here_ |= board_.decide(step_, Decision::lost); }

  [[nodiscard]] bool votes_match() const;
  [[nodiscard]] std::optional<std::pair<Channel, Source>> first_lacked_call() const;
  [[nodiscard]] Settled::Fault shortfall() const;
  [[nodiscard]] Advice advise_undecided();

  [[nodiscard]] bool knows_of_loss(Rank party) const;
  [[nodiscard]] std::optional<Drain> next_drain();
  [[nodiscard]] bool may_have_drained_data() const;
  [[nodiscard]] Advice advise_lost();

  Board board_;
  Rank rank_;
  int ranks_per_host_;
  MembersOf members_of_;
  Number step_ = 0;

  std::map<Channel, std::size_t> made_;  // drained calls too
  Vote vote_;
  bool ran_backward_ = false;
  bool sealed_ = false;
  bool failed_ = false;
  bool block_ended_ = false;
  bool own_fault_ = false;
  bool marked_here_ = false;
  bool saw_mismatch_ = false;

  std::vector<Page::View> pages_;
  Logs logs_;
};

}  // namespace instep::step
