#include "instep/loader/ring.hpp"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <thread>

namespace instep::loader {
namespace {

constexpr std::uint64_t kMebibyte = 1 << 20;

// Both ends, each with its own view of the memory.
class Ring : public testing::Test {
 public:
  std::shared_ptr<Sender> sender = std::make_shared<Sender>(Arena::create());
  std::shared_ptr<Receiver> receiver =
      std::make_shared<Receiver>(Arena(os::Descriptor(dup(sender->descriptor()))));

  void send_filled(Ticket ticket, std::uint64_t size) const {
    const Block block = sender->allocate(size);
    const std::span<std::byte> part(block.data.get(), size);
    std::ranges::fill(part, static_cast<std::byte>(ticket));
    sender->send(ticket, std::to_string(ticket), std::array<std::span<const std::byte>, 1>{part});
  }

  [[nodiscard]] Message next() const {
    std::deque<Message> messages;
    receiver->receive(messages);
    return messages.at(0);
  }

  [[nodiscard]] Message round_trip(Ticket ticket, std::uint64_t size) const {
    send_filled(ticket, size);
    return next();
  }

  [[nodiscard]] std::uint64_t resident() const {
    struct stat status {};
    fstat(sender->descriptor(), &status);
    return static_cast<std::uint64_t>(status.st_blocks) * 512;
  }

  static bool is_whole(const Message& message) {
    const Block& block = message.parts.at(0);
    const std::vector expected(block.size, static_cast<std::byte>(message.ticket));
    return message.bytes == std::to_string(message.ticket) &&
           std::equal(expected.begin(), expected.end(), block.data.get());
  }
};

TEST(FreeSpace, NeighboursAreJoinedAndTheSmallestFitIsTaken) {
  FreeSpace space;
  for (const Range range : {Range{0, 10}, Range{20, 10}, Range{10, 10}, Range{40, 5}}) {
    space.add(range);
  }
  EXPECT_EQ(space.ranges(), (std::map<Offset, std::uint64_t>{{0, 30}, {40, 5}}));
  EXPECT_EQ(space.take(31), std::nullopt);
  EXPECT_EQ(space.take(4), 40);
  EXPECT_EQ(space.take(30), 0);
  EXPECT_EQ(space.ranges(), (std::map<Offset, std::uint64_t>{{44, 1}}));
}

TEST(Arena, ARangeOutsideItIsRefused) {
  Arena arena = Arena::create();
  const Range first = arena.grow();
  EXPECT_EQ(arena.offset_of(arena.at(first)), first.start);
  EXPECT_THROW(arena.at({first.start, first.size + 1}), std::runtime_error);
  EXPECT_THROW(arena.at({first.end(), 1}), std::runtime_error);
  EXPECT_THROW(arena.at({~Offset{0}, 1}), std::runtime_error);
}

TEST_F(Ring, AnAllocatedBlockIsLentOnceAndAnyOtherPartIsCopied) {
  const Block block = sender->allocate(2);
  const std::span<std::byte> own(block.data.get(), 2);
  std::ranges::fill(own, std::byte{1});
  const std::array foreign{std::byte{1}};
  sender->send(1, "", std::array<std::span<const std::byte>, 4>{own, own, own.subspan(1), foreign});
  std::ranges::fill(own, std::byte{2});
  std::vector<int> firsts;
  for (const Block& part : next().parts) {
    firsts.push_back(std::to_integer<int>(*part.data));
  }
  EXPECT_EQ(firsts, (std::vector{2, 1, 1, 1}));
}

TEST_F(Ring, KeptBlocksStayWholeWhileOthersOfAnySizeAreUsedAgain) {
  std::mt19937 luck(1);
  std::vector<Message> kept(8);
  for (Ticket ticket = 0; ticket < 1000; ++ticket) {
    Message& replaced = kept[luck() % kept.size()];
    ASSERT_TRUE(replaced.parts.empty() || is_whole(replaced)) << ticket;
    replaced = round_trip(ticket, luck() % (kMebibyte / 16));
  }
  EXPECT_LT(resident(), kMebibyte);
}

TEST_F(Ring, ClosingLeavesOnlyTheBlocksInUse) {
  std::vector<Message> kept;
  for (const std::uint64_t mebibytes : {1, 5, 2, 1}) {
    kept.push_back(round_trip(kept.size() + 1, mebibytes * kMebibyte));
  }
  send_filled(9, 9 * kMebibyte);
  kept.erase(kept.begin() + 1);
  receiver->close();
  EXPECT_EQ(resident() / kMebibyte, 4);
  kept.erase(kept.begin() + 1);
  EXPECT_EQ(resident() / kMebibyte, 2);
  EXPECT_TRUE(std::ranges::all_of(kept, is_whole));
}

TEST_F(Ring, ABlockThatAChildHasInheritedWaitsForItsEnd) {
  Message inherited = round_trip(1, 1000);
  const std::byte* const address = inherited.parts[0].data.get();
  const pid_t child = fork();
  if (child == 0) {
    raise(SIGSTOP);
    _exit(0);
  }
  // A child that is killed before it has run at all counts as alive for a minute.
  waitpid(child, nullptr, WUNTRACED);
  inherited = {};
  const auto is_used_again = [&] {
    std::vector<Message> kept(4);
    std::ranges::generate(kept, [&] { return round_trip(2, 1000); });
    return *address != std::byte{1};
  };
  EXPECT_FALSE(is_used_again());
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  EXPECT_TRUE(is_used_again() || is_used_again());
}

TEST_F(Ring, MessagesArriveInOrderWhileBlocksAreDroppedElsewhere) {
  constexpr Ticket kMessages = 3000;
  const std::jthread sending([&] {
    for (Ticket ticket = 0; ticket < kMessages; ++ticket) {
      send_filled(ticket, ticket * 37 % 3000);
    }
  });
  std::atomic<int> broken = 0;
  std::jthread dropping;
  for (Ticket expected = 0; expected < kMessages; std::this_thread::yield()) {
    std::deque<Message> messages;
    receiver->receive(messages);
    for (const Message& message : messages) {
      ASSERT_EQ(message.ticket, expected++);
    }
    dropping = std::jthread(
        [&broken, held = std::move(messages)] { broken += std::ranges::all_of(held, is_whole) ? 0 : 1; });
  }
  dropping.join();
  EXPECT_EQ(broken, 0);
}

}  // namespace
}  // namespace instep::loader
