#include "instep/supervisor/envoy.hpp"

#include <csignal>
#include <random>

namespace instep::supervisor {
namespace {

using std::chrono::seconds;

constexpr seconds kFirstReminder{5};
constexpr seconds kTimeToLeave{4};

std::uint64_t random_id() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>(1)(random);
}

}  // namespace

Envoy::Envoy(const Settings& settings, EventQueue& events, cluster::Coordinator::Job job, os::Time now)
    : hosts_(*settings.hosts), events_(events), began_(now), next_reminder_(now + kFirstReminder) {
  if (hosts_.settings.coordinates) {
    // It serves all generations, and each has a prefix of its own.
    os::Program store = settings.store.value();
    store.argv.emplace_back("--for-hosts");
    store_ = os::start(store);
    store_handle_ = os::open_process(store_);
  }
  knock(now);
  if (hosts_.settings.coordinates) {
    coordinator_.emplace(hosts_.settings, std::move(job), delegate_->id(), random_id(), now);
  }
}

Envoy::~Envoy() {
  if (store_ != 0) {
    os::send_signal(store_, store_handle_, SIGKILL);
  }
}

void Envoy::knock(os::Time now) {
  knocked_at_ = now;
  std::vector mailboxes{delegate_.emplace(hosts_.settings, random_id(), now).id()};
  if (hosts_.settings.coordinates) {
    mailboxes.push_back(cluster::kCoordinator);
  }
  link_.emplace(hosts_.link, mailboxes);
}

std::vector<cluster::FromCoordinator> Envoy::receive(os::Time now) {
  // The store that it had found may have been an earlier launch's.
  if (link_->is_broken() && !is_admitted() && !coordinator_ && !left_at_ && now - knocked_at_ >= seconds(1)) {
    knock(now);
  }
  std::vector<cluster::FromCoordinator> messages;
  for (const Link::Letter& letter : link_->receive()) {
    if (letter.mailbox == cluster::kCoordinator) {
      coordinator_.value().receive(letter.bytes, now);
    } else if (auto message = delegate_->receive(letter.bytes, now)) {
      messages.push_back(std::move(*message));
    }
  }
  if (!is_admitted() && !coordinator_ && !left_at_ && now >= next_reminder_) {
    next_reminder_ = now + 2 * (now - began_);
    events_.push({.text = "waiting for the coordinator at " + hosts_.settings.address});
  }
  return messages;
}

void Envoy::flush(os::Time now) {
  link_->send(delegate_->take_outbox());
  log_dropped(delegate_->wastebasket, now);
  if (coordinator_) {
    coordinator_->tend(now);
    link_->send(coordinator_->take_outbox());
    log_dropped(coordinator_->wastebasket(), now);
  }
}

void Envoy::log_dropped(cluster::Wastebasket& wastebasket, os::Time now) {
  for (const auto& [flaw, count] : wastebasket.take(now)) {
    const std::string reason(cluster::name_of(flaw));
    const std::string text = "dropped a message that no host of this job can have sent (" + reason +
                             "); events.jsonl counts all of them";
    events_.push({.kind = Event::Kind::hosts_note,
                  .text = std::exchange(told_of_dropping_, true) ? "" : text,
                  .name = "dropped_messages",
                  .fields = R"({"reason": ")" + reason + R"(", "count": )" + std::to_string(count) + "}"});
  }
}

std::optional<judge::Verdict> Envoy::find_trouble(const std::string& coordinator, os::Time now) const {
  const cluster::Settings& settings = hosts_.settings;
  const std::optional<os::Duration> silence = delegate_->silence(now);
  if (coordinator_ && link_->is_broken()) {
    return judge::Verdict{
        .kind = judge::Kind::unreachable,
        .summary = "the store at " + settings.address + ", which this host serves, has failed"};
  }
  if (is_admitted() && (silence || link_->is_broken())) {
    return judge::Verdict{
        .kind = judge::Kind::unreachable,
        .summary = (coordinator.empty() ? "the host that" : "host " + coordinator + ", which") +
                   " serves the store at " + settings.address + (coordinator.empty() ? "" : ",") +
                   (silence ? " has not answered for " + judge::describe(*silence) : " has gone"),
        .hint = silence ? std::string(cluster::kHintForSilence) : ""};
  }
  if (!is_admitted() && now - began_ >= settings.join_timeout + (coordinator_ ? kTimeToLeave : seconds(0))) {
    return judge::Verdict{
        .kind = judge::Kind::absent,
        .summary =
            "no coordinator has answered at " + settings.address + " in " + judge::describe(now - began_),
        .hint =
            "The host with that address must run the same command, and this one must reach its port.\n"
            "--rdzv-conf join_timeout=SECONDS sets how long to wait."};
  }
  return std::nullopt;
}

bool Envoy::leave(os::Time now) {
  if (!left_at_) {
    left_at_ = now;
    if (is_admitted() && !coordinator_) {
      send(cluster::Farewell{}, now);
      flush(now);
      link_->close();
    }
  }
  return !is_admitted() || link_->is_broken() || delegate_->silence(now) ||
         (coordinator_ && coordinator_->has_ended() ? coordinator_->is_done(now)
                                                    : now - *left_at_ >= kTimeToLeave);
}

}  // namespace instep::supervisor
