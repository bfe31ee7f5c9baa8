#include "instep/loader/ring.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "instep/loader/forks.hpp"
#include "instep/os/shared_memory.hpp"

namespace instep::loader {
namespace {

// A list to which one side adds, and which the other takes whole. Each block begins with its link.
using List = std::atomic<Offset>;
constexpr std::uint64_t kLink = os::kCacheLine;
constexpr Offset kNoEnd = Offset{1} << 62;

struct Lists {
  alignas(os::kCacheLine) List sent;
  alignas(os::kCacheLine) List returned;
};
static_assert(sizeof(Lists) <= Arena::kReserved);

// The block of a message. A Range for each part follows, and then the bytes.
struct Envelope {
  Ticket ticket;
  std::uint64_t parts;
  std::uint64_t bytes;
};

// Free pages are kept for this many messages, so that a steady flow faults on none.
constexpr std::uint64_t kSpareMessages = 8;
constexpr std::uint64_t kSpareBytes = std::uint64_t{16} << 20;

Lists& lists_of(Arena& arena) { return *reinterpret_cast<Lists*>(arena.at({0, sizeof(Lists)})); }
Offset& link_of(Arena& arena, Offset block) { return *reinterpret_cast<Offset*>(arena.at({block, kLink})); }
std::byte* content_of(Arena& arena, Range block) { return arena.at({block.start + kLink, block.size}); }

void push(Arena& arena, List& list, Offset block) {
  Offset first = list.load(std::memory_order_relaxed);
  do {
    link_of(arena, block) = first;
    // Release: the other side may use the block once it has taken the list.
  } while (!list.compare_exchange_weak(first, block, std::memory_order_release, std::memory_order_relaxed));
}

// The oldest first.
std::vector<Offset> take_all(Arena& arena, List& list) {
  std::vector<Offset> blocks;
  // Acquire: pairs with `push`. The first look only spares an empty list's cache line.
  Offset block = list.load(std::memory_order_relaxed) == 0 ? 0 : list.exchange(0, std::memory_order_acquire);
  for (; block != 0; block = link_of(arena, block)) {
    blocks.push_back(block);
  }
  std::ranges::reverse(blocks);
  return blocks;
}

}  // namespace

Offset Sender::reserve(std::uint64_t size) {
  take_back();
  const std::uint64_t whole = kLink + (std::max<std::uint64_t>(size, 1) + kLink - 1) / kLink * kLink;
  std::optional<Offset> block;
  while (!(block = free_.take(whole))) {
    // Only as much as is needed, so that pages which have been touched are used first.
    while (untouched_.size < whole) {
      untouched_ = arena_.grow();
    }
    free_.add({untouched_.start, whole});
    untouched_ = {untouched_.start + whole, untouched_.size - whole};
  }
  uses_[*block] = {.size = whole};
  used_ += whole;
  most_used_ = std::max(most_used_, used_);
  return *block;
}

Block Sender::allocate(std::uint64_t size) {
  const Offset block = reserve(size);
  uses_[block].held = true;
  const auto drop = [self = shared_from_this(), block](std::byte*) { self->release(block, &Use::held); };
  return {{content_of(arena_, {block, size}), drop}, size};
}

Offset Sender::lend(std::span<const std::byte> part) {
  if (const auto offset = arena_.offset_of(part.data())) {
    const auto use = uses_.find(*offset - kLink);
    if (use != uses_.end() && !use->second.lent && kLink + part.size() <= use->second.size) {
      use->second.lent = true;
      return use->first;
    }
  }
  const Offset block = reserve(part.size());
  uses_[block].lent = true;
  std::ranges::copy(part, content_of(arena_, {block, part.size()}));
  return block;
}

void Sender::send(Ticket ticket, std::string_view bytes, std::span<const std::span<const std::byte>> parts) {
  const std::uint64_t size = sizeof(Envelope) + parts.size() * sizeof(Range) + bytes.size();
  const Offset block = reserve(size);
  uses_[block].lent = true;
  auto* envelope = reinterpret_cast<Envelope*>(content_of(arena_, {block, size}));
  *envelope = {ticket, parts.size(), bytes.size()};
  auto* range = reinterpret_cast<Range*>(envelope + 1);
  std::uint64_t total = size;
  for (const auto part : parts) {
    *range++ = {lend(part), part.size()};
    total += part.size();
  }
  std::ranges::copy(bytes, reinterpret_cast<char*>(range));
  push(arena_, lists_of(arena_).sent, block);
  largest_message_ = std::max(largest_message_, total);
  trim();
}

void Sender::release(Offset block, bool Use::*claim) {
  const auto use = uses_.find(block);
  if (use == uses_.end()) {
    return;
  }
  use->second.*claim = false;
  if (!use->second.held && !use->second.lent) {
    free_.add({block, use->second.size});
    used_ -= use->second.size;
    uses_.erase(use);
  }
}

void Sender::take_back() {
  for (const Offset block : take_all(arena_, lists_of(arena_).returned)) {
    release(block, &Use::lent);
  }
}

// For when the receiver has kept many blocks, and then dropped them.
void Sender::trim() {
  if (most_used_ - used_ > kSpareBytes + kSpareMessages * largest_message_) {
    for (const auto& [start, size] : free_.ranges()) {
      arena_.discard({start, size});
    }
    most_used_ = used_;
  }
}

void Receiver::receive(std::deque<Message>& messages) {
  // Destroyed after the lock is released, since dropping a block takes it.
  std::vector<Message> fresh;
  {
    const std::lock_guard lock(mutex_);
    for (const Offset envelope : closed_ ? std::vector<Offset>() : take_all(arena_, lists_of(arena_).sent)) {
      read(envelope, fresh.emplace_back());
      push(arena_, lists_of(arena_).returned, envelope);
      give_back_inherited();
    }
  }
  std::ranges::move(fresh, std::back_inserter(messages));
}

void Receiver::read(Offset block, Message& message) {
  const Envelope envelope = *reinterpret_cast<Envelope*>(content_of(arena_, {block, sizeof(Envelope)}));
  const std::uint64_t size = sizeof(Envelope) + envelope.parts * sizeof(Range) + envelope.bytes;
  const auto* parts = reinterpret_cast<Range*>(content_of(arena_, {block, size}) + sizeof(Envelope));
  message.ticket = envelope.ticket;
  message.bytes.assign(reinterpret_cast<const char*>(parts + envelope.parts), envelope.bytes);
  message.parts.reserve(envelope.parts);
  for (const Range& part : std::span(parts, envelope.parts)) {
    message.parts.push_back(hold(part));
  }
}

Block Receiver::hold(Range part) {
  std::byte* const content = content_of(arena_, part);
  held_[part.start] = part.end() + kLink;
  const auto release = [self = shared_from_this(), block = part.start, forks = forks_so_far()](std::byte*) {
    self->drop(block, forks);
  };
  return {{content, release}, part.size};
}

void Receiver::drop(Offset block, std::uint64_t forks_before) {
  if (getpid() != owner_) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (const std::uint64_t forks = forks_so_far(); child_lives(forks_before, forks)) {
    inherited_.push_back({block, forks_before, forks});
  } else {
    give_back(block);
  }
}

void Receiver::give_back(Offset block) {
  const auto next = held_.erase(held_.find(block));
  if (!closed_) {
    push(arena_, lists_of(arena_).returned, block);
    return;
  }
  if (abandoned_) {
    return;
  }
  const Offset start = next == held_.begin() ? Arena::kReserved : std::prev(next)->second;
  arena_.discard({start, (next == held_.end() ? kNoEnd : next->first) - start});
}

// Up to the first that is still needed, which goes to the back. So a message costs one vain look at most.
void Receiver::give_back_inherited() {
  while (!inherited_.empty()) {
    const Inherited oldest = inherited_.front();
    inherited_.pop_front();
    if (child_lives(oldest.from, oldest.to)) {
      inherited_.push_back(oldest);
      return;
    }
    give_back(oldest.block);
  }
}

void Receiver::abandon() {
  const std::lock_guard lock(mutex_);
  closed_ = abandoned_ = true;
  arena_.close_descriptor();
}

void Receiver::close() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(closed_, true)) {
    return;
  }
  arena_.close_descriptor();
  Offset start = Arena::kReserved;
  for (const auto& [block, end] : held_) {
    arena_.discard({start, block - start});
    start = end;
  }
  arena_.discard({start, kNoEnd - start});
}

}  // namespace instep::loader
