// The ring: blocks of shared memory go from a sender to a receiver, and come back to be used again once the
// receiver has dropped them. Neither side takes a lock that the other could leave held.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "instep/loader/free_space.hpp"

namespace instep::loader {

// Its memory is valid, and is nobody else's, for as long as a copy of it exists.
struct Block {
  std::shared_ptr<std::byte> data;
  std::uint64_t size = 0;
};

using Ticket = std::uint64_t;

struct Message {
  Ticket ticket = 0;
  std::string bytes;
  std::vector<Block> parts;
};

// One thread at a time may use it and drop its blocks.
class Sender : public std::enable_shared_from_this<Sender> {
 public:
  explicit Sender(Arena arena) : arena_(std::move(arena)) {}

  [[nodiscard]] int descriptor() const { return arena_.descriptor(); }
  // Aligned to a cache line.
  Block allocate(std::uint64_t size);
  // A part that begins a block from `allocate` is not copied.
  void send(Ticket ticket, std::string_view bytes, std::span<const std::span<const std::byte>> parts = {});

 private:
  struct Use {
    std::uint64_t size = 0;
    bool held = false;  // by this process
    bool lent = false;
  };

  Offset reserve(std::uint64_t size);
  Offset lend(std::span<const std::byte> part);
  void release(Offset block, bool Use::*claim);
  void take_back();
  void trim();

  Arena arena_;
  FreeSpace free_;
  Range untouched_;
  std::unordered_map<Offset, Use> uses_;
  std::uint64_t used_ = 0;
  std::uint64_t most_used_ = 0;  // since free pages were last discarded
  std::uint64_t largest_message_ = 0;
};

// One thread at a time may receive. Any thread may drop a block.
class Receiver : public std::enable_shared_from_this<Receiver> {
 public:
  explicit Receiver(Arena arena) : arena_(std::move(arena)) {}

  [[nodiscard]] int descriptor() const { return arena_.descriptor(); }
  // Appends what has been sent since the last call.
  void receive(std::deque<Message>& messages);
  // Keeps only the memory of blocks that are in use, and gives that back as they are dropped.
  void close();
  // For a sender that still uses its blocks: all memory stays until both sides have let go of all of it.
  void abandon();

 private:
  struct Inherited {
    Offset block;
    std::uint64_t from, to;  // the forks that it has seen
  };

  void read(Offset block, Message& message);
  Block hold(Range part);
  void drop(Offset block, std::uint64_t forks_before);
  void give_back(Offset block);
  void give_back_inherited();

  const pid_t owner_ = getpid();
  std::mutex mutex_;
  Arena arena_;
  std::map<Offset, Offset> held_;  // each block's end
  std::deque<Inherited> inherited_;
  bool closed_ = false;
  bool abandoned_ = false;
};

}  // namespace instep::loader
