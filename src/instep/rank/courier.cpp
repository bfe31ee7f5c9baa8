#include "instep/rank/courier.hpp"

#include <algorithm>

#include "instep/os/process.hpp"
#include "instep/step/packing.hpp"

namespace instep::rank {
namespace {

std::atomic<Wire::Maker> wire_maker = nullptr;

// A message is a run of items. Each is this head and a string.
struct Item {
  enum class Kind : std::uint32_t { news, record, parcel };

  Kind kind;
  std::uint32_t about = 0;  // a record's shelves, or a parcel's operation
};

void add_item(std::string& message, Item item, std::string_view bytes) {
  step::pack(message, item);
  step::pack_string(message, bytes);
}

}  // namespace

void Wire::install(Maker maker) { wire_maker = maker; }

std::unique_ptr<Wire> Wire::over(std::uintptr_t handle) { return wire_maker.load()(handle); }

Courier::Courier(std::unique_ptr<Wire> wire, step::Board board, journal::Rank rank, int ranks_per_host,
                 std::function<void()> ring)
    : wire_(std::move(wire)),
      board_(board),
      ranks_per_host_(ranks_per_host),
      place_(rank % ranks_per_host),
      ring_(std::move(ring)),
      herald_(board, rank),
      counterparts_(board.ranks() / ranks_per_host) {
  for (int host = 0; host < std::ssize(counterparts_); ++host) {
    if (rank_on(host) != rank) {
      other_hosts_.push_back(host);
    }
  }
  try {
    threads_.emplace_back([this] { watch(); });
    for (const int host : other_hosts_) {
      threads_.emplace_back([this, host] { listen(host); });
    }
  } catch (...) {
    close(false);
    throw;
  }
}

void Courier::close(bool flush) {
  {
    const std::lock_guard lock(sending_);
    if (closed_) {
      return;
    }
    // The last records may be what a host that ends later saves.
    if (flush && !outbox_.empty()) {
      send_outbox();
    }
    closed_ = true;
  }
  wire_->close(flush);
  board_.alarm().ring();
  for (std::thread& thread : threads_) {
    thread.join();
  }
  wire_.reset();
}

void Courier::send_outbox() {
  if (!closed_) {
    wire_->send(outbox_, other_hosts_);
    ++messages_;
  }
  outbox_.clear();
}

void Courier::begin(step::Number step) {
  const std::lock_guard lock(sending_);
  herald_.begin(step);
}

void Courier::tell(bool asks) {
  // Either this sees a mark that has just come, or the thread that the alarm wakes sees the rank's change.
  os::full_fence();
  const std::lock_guard lock(sending_);
  if (const auto news = herald_.news(asks)) {
    add_item(outbox_, {Item::Kind::news}, news->bytes);
    send_outbox();
    if (news->alarming) {
      board_.alarm().ring();
    }
  }
}

std::uint32_t Courier::add_shelves(const std::shared_ptr<step::FarShelves>& shelves) {
  const std::lock_guard lock(receiving_);
  shelves_.push_back(shelves);
  return static_cast<std::uint32_t>(shelves_.size() - 1);
}

void Courier::send_record(std::uint32_t shelves, std::string_view packed, bool at_once) {
  const std::lock_guard lock(sending_);
  add_item(outbox_, {Item::Kind::record, shelves}, packed);
  if (at_once) {
    send_outbox();
  }
}

void Courier::send_parcel(journal::Op op, std::string_view data,
                          const std::optional<std::vector<int>>& receivers) {
  const std::lock_guard lock(sending_);
  const std::string records = std::exchange(outbox_, {});
  for (const bool full : {true, false}) {
    std::vector<int> hosts;
    std::ranges::copy_if(other_hosts_, std::back_inserter(hosts), [&](int host) {
      return full == (!receivers || std::ranges::count(*receivers, host) != 0);
    });
    if (!hosts.empty() && !closed_) {
      std::string message = records;
      add_item(message, {Item::Kind::parcel, static_cast<std::uint32_t>(op)}, full ? data : "");
      wire_->send(message, hosts);
    }
  }
  ++messages_;
}

std::optional<std::vector<Courier::Parcel>> Courier::take_parcels() {
  const std::lock_guard lock(receiving_);
  if (std::ranges::any_of(other_hosts_, [&](int host) { return counterparts_[host].parcels.empty(); })) {
    return std::nullopt;
  }
  std::vector<Parcel> all(counterparts_.size());
  for (const int host : other_hosts_) {
    all[host] = std::move(counterparts_[host].parcels.front());
    counterparts_[host].parcels.pop_front();
  }
  return all;
}

std::optional<journal::Rank> Courier::gone_without_parcel() {
  const std::lock_guard lock(receiving_);
  const auto found = std::ranges::find_if(other_hosts_, [&](int host) {
    return counterparts_[host].gone_at != os::kNever && counterparts_[host].parcels.empty();
  });
  return found == other_hosts_.end() ? std::nullopt : std::optional(rank_on(*found));
}

std::optional<journal::Rank> Courier::gone_before(os::Time time) {
  const std::lock_guard lock(receiving_);
  const auto found =
      std::ranges::find_if(other_hosts_, [&](int host) { return counterparts_[host].gone_at < time; });
  return found == other_hosts_.end() ? std::nullopt : std::optional(rank_on(*found));
}

std::uint64_t Courier::messages() {
  const std::lock_guard lock(sending_);
  return messages_;
}

void Courier::watch() {
  os::become_background_thread();
  while (true) {
    const os::Bell::Ticket ticket = board_.alarm().arm();
    if (closed_) {
      return;
    }
    tell();
    board_.alarm().sleep(ticket, os::kNever);
  }
}

void Courier::listen(int host) {
  os::become_background_thread();
  try {
    while (const auto message = wire_->receive(host)) {
      deliver(host, *message);
      ring_();
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever needs the counterpart raises
  }
  {
    const std::lock_guard lock(receiving_);
    counterparts_[host].gone_at = os::Clock::now();
  }
  ring_();
}

void Courier::deliver(int host, std::string_view message) {
  for (step::Unpacker unpacker(message); !unpacker.empty();) {
    const auto item = unpacker.take<Item>();
    const std::string_view bytes = unpacker.take_string();
    if (item.kind == Item::Kind::news) {
      if (step::take_in(board_, rank_on(host), bytes)) {
        board_.alarm().ring();
      }
      continue;
    }
    const std::lock_guard lock(receiving_);
    if (item.kind == Item::Kind::parcel) {
      counterparts_[host].parcels.push_back({static_cast<journal::Op>(item.about), std::string(bytes)});
    } else if (const auto shelves = shelves_.at(item.about).lock()) {
      shelves->put(host, bytes);
    }
  }
}

}  // namespace instep::rank
