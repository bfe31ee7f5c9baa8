#include "instep/step/commit.hpp"

#include <algorithm>

namespace instep::step {

using Fault = Settled::Fault;

void Commit::begin() {
  ++step_;
  page().begin(step_);
  made_.clear();
  logs_.clear();
  vote_ = {};
  ran_backward_ = sealed_ = failed_ = block_ended_ = own_fault_ = marked_here_ = saw_mismatch_ = false;
}

bool Commit::has_called(journal::GroupId group) const {
  return std::ranges::any_of(made_, [&](const auto& made) { return made.first.group == group; });
}

bool Commit::announce(const Notice& notice, std::string_view description) {
  // A mark that comes after this look does no harm, since peers drain until this rank has sealed.
  if (sealed_ || decision() != Decision::none) {
    return false;
  }
  const std::size_t number = made_[notice.channel]++;
  const bool ordered = notice.channel.kind != Channel::Kind::message;
  vote_.calls += journal::digest(notice.fingerprint, ordered ? number : 0) * notice.weight + notice.balance;
  ran_backward_ |= notice.source == Source::backward;
  Logs::write(page(), notice, description);
  return true;
}

Commit::Gate Commit::gate(const Channel& channel) {
  read_pages();
  read_logs();
  Gate gate = Gate::open;
  for (const Rank party : parties_of(channel)) {
    // A spoiled page hides the call, and keeps the step from being drained anyway.
    if (logs_.count(channel, party) < made(channel) && !pages_[party].spoiled) {
      // A party that has voted without the call is about to mark the step.
      if (pages_[party].sealed && decision() == Decision::lost) {
        return Gate::shut;
      }
      gate = Gate::wait;
    }
  }
  return gate;
}

bool Commit::was_drained(const Channel& channel, std::size_t place) {
  read_pages();
  read_logs();
  return std::ranges::any_of(parties_of(channel),
                             [&](Rank party) { return logs_.count(channel, party) <= place; });
}

void Commit::look_ahead(bool promises, bool retracts, std::uint64_t history) {
  vote_.promises = promises;
  vote_.retracts = retracts;
  vote_.history = history;
}

bool Commit::all_promise() {
  read_pages();
  return std::ranges::all_of(
      pages_, [](const Page::View& page) { return page.vote != nullptr && page.vote->promises; });
}

void Commit::vote(std::uint32_t updates, std::uint64_t optimizers, bool block_ended) {
  vote_.updates = updates;
  vote_.optimizers = optimizers;
  block_ended_ = block_ended;
  sealed_ = true;
  page().seal(vote_);
}

void Commit::fail(bool own_fault) {
  // Another host may have committed on this rank's vote.
  if (ranks_per_host_ == 0 || !sealed_ || saw_mismatch_) {
    mark_lost();
  }
  failed_ = true;
  if (!std::exchange(sealed_, true)) {
    own_fault_ = own_fault;
    page().seal();
  }
}

Advice Commit::advise() {
  // The decision comes first: once a step is committed, its pages no longer matter.
  const Decision decided = decision();
  if (decided == Decision::committed) {
    return Committed{};
  }
  if (decided != Decision::none && !failed_) {
    return Lost{};
  }
  if (decided == Decision::retracted) {
    return Settled{Fault::retracted};
  }
  read_pages();
  Advice advice = decided == Decision::lost ? advise_lost() : advise_undecided();
  saw_mismatch_ |= std::holds_alternative<Mismatch>(advice);
  return advice;
}

std::vector<Rank> Commit::parties_of(const Channel& channel) const {
  if (channel.kind != Channel::Kind::message) {
    return members_of_(channel.group);
  }
  const bool known = channel.sender != journal::kAnyRank && channel.receiver != journal::kAnyRank;
  return known && (channel.sender == rank_ || channel.receiver == rank_)
             ? std::vector{channel.sender, channel.receiver}
             : std::vector<Rank>{};
}

std::size_t Commit::made(const Channel& channel) const {
  const auto found = made_.find(channel);
  return found == made_.end() ? 0 : found->second;
}

void Commit::read_pages() {
  for (Rank rank = 0; rank < board_.ranks(); ++rank) {
    pages_[rank] = board_.page(rank, step_).read(step_);
  }
}

void Commit::read_logs() {
  for (Rank rank = 0; rank < board_.ranks(); ++rank) {
    logs_.read(rank, pages_[rank].log);
  }
}

bool Commit::votes_match() const {
  std::uint64_t calls = 0;
  for (const Page::View& page : pages_) {
    if (page.vote == nullptr || page.vote->updates != vote_.updates ||
        page.vote->optimizers != vote_.optimizers || page.vote->history != vote_.history) {
      return false;
    }
    calls += page.vote->calls;
  }
  return calls == 0;
}

// A call of DDP's goes before the user's, since skipping a pass may explain why those are lacking too.
std::optional<std::pair<Channel, Source>> Commit::first_lacked_call() const {
  std::optional<std::pair<Channel, Source>> lacked;
  for (const auto& [channel, ranks] : logs_.channels()) {
    const std::size_t own = logs_.count(channel, rank_);
    const bool unknowable = channel.kind == Channel::Kind::message && logs_.has_recv_from_any_rank();
    for (const auto& [rank, entries] : ranks) {
      if (entries.size() > own && !unknowable && (!lacked || lacked->second < entries[own].source) &&
          !parties_of(channel).empty()) {
        lacked = {channel, entries[own].source};
      }
    }
  }
  return pages_[rank_].spoiled ? std::nullopt : lacked;
}

Fault Commit::shortfall() const {
  if (pages_[rank_].vote == nullptr) {
    return own_fault_ ? Fault::failed : Fault::none;
  }
  if (const auto lacked = first_lacked_call()) {
    const bool gave_up_on_batch = block_ended_ && !ran_backward_;
    return lacked->second != Source::user || gave_up_on_batch ? Fault::fewer_passes : Fault::none;
  }
  const bool behind = std::ranges::any_of(pages_, [&](const Page::View& page) {
    return page.vote != nullptr && page.vote->updates > vote_.updates;
  });
  return behind ? Fault::fewer_updates : Fault::none;
}

Advice Commit::advise_undecided() {
  if (votes_match()) {
    const bool retracted =
        std::ranges::any_of(pages_, [](const Page::View& page) { return page.vote->retracts; });
    (void)board_.decide(step_, retracted ? Decision::retracted : Decision::committed);
    return advise();
  }
  read_logs();
  if (shortfall() != Fault::none) {
    mark_lost();
    return advise();
  }
  if (const auto lacked = first_lacked_call()) {
    return Mismatch{lacked->first};
  }
  if (std::ranges::any_of(pages_, [](const Page::View& page) { return page.vote == nullptr; })) {
    return Wait{};
  }
  // A rank with fewer updates or calls than this one finds that for itself, and acts on it.
  if (std::ranges::any_of(pages_,
                          [&](const Page::View& page) { return page.vote->updates != vote_.updates; })) {
    return Wait{};
  }
  const auto differ_in = [&](std::uint64_t Vote::*field) {
    return std::ranges::any_of(pages_,
                               [&](const Page::View& page) { return page.vote->*field != vote_.*field; });
  };
  return Mismatch{.in_optimizers = differ_in(&Vote::optimizers), .in_history = differ_in(&Vote::history)};
}

// Drained data must not reach a rank before the mark does, or it would take that for real.
bool Commit::knows_of_loss(Rank party) const {
  return ranks_per_host_ == 0 || party / ranks_per_host_ == rank_ / ranks_per_host_ || pages_[party].warned;
}

// A call is drained once every party has announced it or sealed, since its form may depend on all of them.
std::optional<Drain> Commit::next_drain() {
  for (const auto& [channel, ranks] : logs_.channels()) {
    const std::size_t next = made(channel);
    const bool lacked = std::ranges::any_of(ranks, [&](const auto& log) { return log.second.size() > next; });
    if (!lacked || channel.kind == Channel::Kind::gated) {
      continue;
    }
    Drain drain{channel};
    bool known = true;
    for (const Rank party : parties_of(channel)) {
      const bool announced = logs_.count(channel, party) > next;
      known &= (announced && knows_of_loss(party)) || pages_[party].sealed;
      drain.descriptions.push_back(announced ? ranks.at(party)[next].description : "");
    }
    if (known && !drain.descriptions.empty()) {
      ++made_[channel];
      return drain;
    }
  }
  return std::nullopt;
}

bool Commit::may_have_drained_data() const {
  return std::ranges::any_of(logs_.channels(), [&](const auto& known) {
    const Channel& channel = known.first;
    return std::ranges::any_of(parties_of(channel), [&](Rank party) {
      return logs_.count(channel, party) < logs_.count(channel, rank_);
    });
  });
}

Advice Commit::advise_lost() {
  read_logs();
  if (logs_.has_recv_from_any_rank() || std::ranges::any_of(pages_, &Page::View::spoiled)) {
    return Stuck{marked_here_, logs_.has_recv_from_any_rank()};
  }
  if (auto drain = next_drain()) {
    return std::move(*drain);
  }
  if (!std::ranges::all_of(pages_, &Page::View::sealed)) {
    return Wait{};
  }
  // The rank that set the mark always drops its batch, so that the job moves on.
  const Fault fault = shortfall();
  if (marked_here_) {
    return Settled{fault == Fault::none ? Fault::failed : fault};
  }
  return Settled{may_have_drained_data() ? Fault::none : fault};
}

}  // namespace instep::step
