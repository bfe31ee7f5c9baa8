#include "instep/cluster/delegate.hpp"

namespace instep::cluster {
namespace {

// A stranger could have sent the wrongly signed letter, so the right one gets this long to come.
constexpr std::chrono::seconds kTimeForRightAnswer{3};

void drop_stacks(Report& report) {
  for (WorldReport& world : report.worlds) {
    for (RankAccount& rank : world.testimony ? std::span(world.testimony->ranks) : std::span<RankAccount>()) {
      if (rank.facts) {
        rank.facts->threads.clear();
        rank.facts->children.clear();
      }
    }
  }
}

void drop_calls(Report& report) {
  for (WorldReport& world : report.worlds) {
    for (GroupAccount& group :
         world.testimony ? std::span(world.testimony->groups) : std::span<GroupAccount>()) {
      group.followed &= std::exchange(group.open, {}).empty();
    }
  }
}

// What is too long for a letter loses its stacks, and then its calls, which are no longer compared.
std::string fitted(FromHost message, Time now) {
  std::string body = encode(message, now);
  if (auto* report = std::get_if<Report>(&message); report != nullptr && body.size() > kMaxBodyBytes) {
    drop_stacks(*report);
    if (body = encode(message, now); body.size() > kMaxBodyBytes) {
      drop_calls(*report);
      body = encode(message, now);
    }
  }
  return body;
}

}  // namespace

Delegate::Delegate(const Settings& settings, HostId id, Time now)
    : settings_(settings), id_(id), heard_at_(now) {
  send(Knock{}, now);
}

std::optional<FromCoordinator> Delegate::receive(std::string_view letter, Time now) {
  const Opened opened = open(letter, settings_.sign);
  const Envelope& envelope = opened.envelope;
  const auto drop = [&](Flaw flaw) {
    wastebasket.add(flaw);
    return std::nullopt;
  };
  if (opened.flaw == Flaw::unsigned_letter && session_ == 0 && envelope.receiver == id_) {
    wrongly_signed_at_ = wrongly_signed_at_.value_or(now);
    return std::nullopt;
  }
  if (opened.flaw) {
    return drop(*opened.flaw);
  }
  if (envelope.sender != kCoordinator || envelope.receiver != id_ || envelope.number <= received_ ||
      (session_ != 0 && envelope.session != session_)) {
    return drop(Flaw::replayed);
  }
  std::optional<FromCoordinator> message = decode_from_coordinator(opened.body, now);
  if (!message || (session_ == 0) != std::holds_alternative<Challenge>(*message)) {
    return drop(Flaw::garbage);
  }
  received_ = envelope.number;
  heard_at_ = now;
  if (std::exchange(session_, envelope.session) == 0) {
    send(Apply{settings_.name, settings_.node_rank, settings_.terms}, now);
    return std::nullopt;
  }
  admitted_ |= !std::holds_alternative<Refusal>(*message);
  if (const auto* beat = std::get_if<Beat>(&*message)) {
    has_job_ |= beat->has_job;
    return std::nullopt;
  }
  return message;
}

void Delegate::send(FromHost message, Time now) {
  told_at_ = now;
  outbox_.push_back({.number = kCoordinator,
                     .letter = seal({id_, kCoordinator, session_, ++sent_}, fitted(std::move(message), now),
                                    settings_.sign)});
}

void Delegate::show(const Pulse& pulse, Time now) {
  has_job_ |= pulse.has_job;
  if (admitted_ && (pulse != pulse_ || now - told_at_ >= settings_.beat())) {
    pulse_ = pulse;
    send(pulse, now);
  }
}

std::optional<Duration> Delegate::silence(Time now) const {
  const Duration timeout = settings_.timeout(has_job_);
  return admitted_ && now - heard_at_ >= timeout ? std::optional(timeout) : std::nullopt;
}

bool Delegate::has_wrong_token(Time now) const {
  return session_ == 0 && wrongly_signed_at_ && now - *wrongly_signed_at_ >= kTimeForRightAnswer;
}

}  // namespace instep::cluster
