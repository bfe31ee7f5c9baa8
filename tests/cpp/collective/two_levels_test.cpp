#include "instep/collective/two_levels.hpp"

#include <gtest/gtest.h>

#include <latch>

#include "collective/fake_bridge.hpp"
#include "collective/ranks.hpp"

namespace instep::collective {
namespace {

using Words = std::vector<std::uint32_t>;

// Several chunks on two hosts of two ranks, and the last is short.
constexpr std::size_t kManyWords = 8'600'001;

class Cluster {
 public:
  Cluster(int hosts, int ranks_per_host) : hosts_(hosts), ranks_per_host_(ranks_per_host) {
    for (int place = 0; place < ranks_per_host; ++place) {
      networks.emplace_back(hosts);
    }
  }

  // `body` gets the rank in the whole group.
  void run(const std::function<void(Transport&, Rank)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(hosts_);
    for (int host = 0; host < hosts_; ++host) {
      threads.emplace_back([&, host] {
        run_ranks(ranks_per_host_, [&](Transport& transport) {
          const Rank place = transport.place().rank;
          transport.set_bridge(std::make_unique<FakeBridge>(networks[place], host, hosts_));
          body(transport, host * ranks_per_host_ + place);
        });
      });
    }
  }

  std::deque<FakeNetwork> networks;

 private:
  int hosts_;
  int ranks_per_host_;
};

// It is submitted when it is made, and is abandoned after a failure, as the guard does it.
class Summing final : public Awaitable {
 public:
  Summing(Transport& transport, Words& words, journal::DType dtype = journal::DType::int32,
          std::chrono::milliseconds limit = std::chrono::seconds(60))
      : Awaitable(transport) {
    call = {journal::Op::all_reduce, dtype, journal::ReduceOp::sum, false, 0, words.size()};
    plan_.emplace(transport, call, bytes_of(words), dtype, call.reduce);
    steps = plan_->steps();
    timeout = limit;
    transport.submit(*this);
  }

  std::string bridge_error;

 private:
  void before_done() override { bridge_error = failure.cause ? plan_->abandon() : ""; }

  std::optional<TwoLevels> plan_;
};

// Each rank has a bit of its own in the factor, so a part that is missed, doubled or misplaced shows.
Words multiples_of(std::uint32_t factor, std::size_t count) {
  Words words(count);
  for (std::size_t index = 0; index < count; ++index) {
    words[index] = static_cast<std::uint32_t>(index + 1) * factor;
  }
  return words;
}

Words words_of(Rank rank, std::size_t count) {
  return multiples_of(1U << static_cast<unsigned>(rank), count);
}
Words total_of(int ranks, std::size_t count) {
  return multiples_of((1U << static_cast<unsigned>(ranks)) - 1, count);
}

TEST(TwoLevels, EveryRankGetsTheSumWhetherTheBridgeReducesOrOnlyGathers) {
  for (const std::pair<int, int>& shape : {std::pair{2, 2}, {3, 2}, {2, 3}}) {
    Cluster(shape.first, shape.second).run([&](Transport& transport, Rank rank) {
      for (const journal::DType dtype : {journal::DType::int32, journal::DType::uint32}) {
        for (const std::size_t count : {0, 1, 1024, 1025, 131'071, 200'003}) {
          Words words = words_of(rank, count);
          ASSERT_EQ(Summing(transport, words, dtype).wait(), Reason::none);
          EXPECT_TRUE(words == total_of(shape.first * shape.second, count)) << count;
        }
      }
    });
  }
}

TEST(TwoLevels, LargeDataCrossesOnceAndIsSharedOutAmongTheBridges) {
  Cluster cluster(2, 2);
  const Words total = total_of(4, kManyWords);
  cluster.run([&](Transport& transport, Rank rank) {
    Words words = words_of(rank, kManyWords);
    ASSERT_EQ(Summing(transport, words).wait(), Reason::none);
    EXPECT_TRUE(words == total);
  });
  for (FakeNetwork& network : cluster.networks) {
    EXPECT_NEAR(static_cast<double>(network.carried()), kManyWords * sizeof(std::uint32_t), 16'384);
  }
}

TEST(TwoLevels, CallsFinishInTheBackgroundAndARequestWithNoStepsEndsAfterThem) {
  Cluster(2, 2).run([](Transport& transport, Rank rank) {
    std::deque<Words> all;
    std::deque<Summing> calls;
    for (std::size_t turn = 0; turn < 12; ++turn) {
      calls.emplace_back(transport, all.emplace_back(words_of(rank, turn * turn * 1000)));
    }
    transport.run_in_background();
    if (rank == 0) {
      Request last;
      transport.submit(last);
      transport.wait(last);
      EXPECT_TRUE(transport.idle());
      EXPECT_TRUE(calls.back().finished());
      transport.close();  // a worker may still hold `last`
    }
    for (std::size_t turn = 0; turn < calls.size(); ++turn) {
      EXPECT_EQ(calls[turn].watch(), Reason::none);
      EXPECT_TRUE(all[turn] == total_of(4, all[turn].size()));
    }
  });
}

TEST(TwoLevels, CallsThatDifferFailOnAllRanksAndChangeNoData) {
  struct Case {
    std::size_t usual, odd;
    journal::DType odd_dtype;
    Rank first_odd_rank;  // 2 is the second host, and 3 only one of its ranks
  };
  constexpr auto kSame = journal::DType::int32;
  for (const Case& each :
       {Case{3, 4, kSame, 2}, Case{3, 200'000, kSame, 2}, Case{200'000, 200'001, kSame, 2},
        Case{3, 3, journal::DType::float32, 2}, Case{3, 4, kSame, 3}, Case{200'000, 200'001, kSame, 3}}) {
    Cluster(2, 2).run([&](Transport& transport, Rank rank) {
      const bool odd = rank >= each.first_odd_rank;
      Words words = words_of(rank, odd ? each.odd : each.usual);
      const Reason reason = Summing(transport, words, odd ? each.odd_dtype : kSame).wait();
      EXPECT_TRUE(reason == Reason::mismatch || (reason == Reason::cut_off && each.first_odd_rank == 3));
      EXPECT_TRUE(words == words_of(rank, words.size()));
    });
  }
}

TEST(TwoLevels, VerdictEndsTheWaitForAHostThatNeverComes) {
  Cluster cluster(2, 2);
  cluster.run([&](Transport& transport, Rank rank) {
    if (rank >= 2) {
      return;
    }
    Words words = words_of(rank, 200'000);
    Summing call(transport, words);
    transport.run_in_background();
    while (cluster.networks[0].carried() == 0) {
      std::this_thread::yield();
    }
    transport.break_group(Reason::verdict);
    EXPECT_EQ(call.watch(), Reason::verdict);
  });
}

TEST(TwoLevels, TimeoutOnOneHostFailsTheCallOfALateOne) {
  std::latch timed_out(2);
  Cluster(2, 2).run([&](Transport& transport, Rank rank) {
    Words words = words_of(rank, 5);
    if (rank < 2) {
      const std::chrono::milliseconds limit(20);
      EXPECT_EQ(Summing(transport, words, journal::DType::int32, limit).wait(), Reason::timed_out);
      timed_out.count_down();
    } else {
      timed_out.wait();
      Summing late(transport, words);
      EXPECT_EQ(late.wait(), Reason::cut_off);
      EXPECT_EQ(late.bridge_error, rank == 2 ? "cut" : "");
    }
  });
}

TEST(TwoLevels, LossOfOneBridgeInMidCallFailsEveryRankForGood) {
  Cluster cluster(2, 2);
  cluster.networks[1].cut();  // the greeting takes the other
  cluster.run([](Transport& transport, Rank rank) {
    Words words = words_of(rank, kManyWords);
    EXPECT_EQ(Summing(transport, words).wait(), Reason::cut_off);
    words.resize(1);
    EXPECT_EQ(Summing(transport, words).wait(), Reason::cut_off);
  });
}

}  // namespace
}  // namespace instep::collective
