#include <gtest/gtest.h>

#include <latch>
#include <random>

#include "collective/ranks.hpp"

namespace instep::collective {
namespace {

using journal::Op;
using Floats = std::vector<float>;

// Magnitudes vary, so that another order of summing gives other bits.
Floats input_of(std::uint64_t seed, Rank rank, std::size_t count) {
  std::minstd_rand random(journal::digest(seed, rank));
  Floats values(count);
  for (float& value : values) {
    value = static_cast<float>(random() % 2001) / static_cast<float>(1 + random() % 997) - 3;
  }
  return values;
}

Floats sum_in_rank_order(std::uint64_t seed, int ranks, std::size_t count) {
  Floats sum = input_of(seed, 0, count);
  for (Rank rank = 1; rank < ranks; ++rank) {
    std::ranges::transform(sum, input_of(seed, rank, count), sum.begin(), std::plus{});
  }
  return sum;
}

// From nothing to several chunks, and as often small as large.
std::size_t count_for(std::uint64_t seed) {
  const std::uint64_t bits = journal::digest(seed, 0);
  return (bits >> 8U) % (std::size_t{1} << (bits % 18));
}

void check_all_reduce(Transport& transport, std::uint64_t seed) {
  const Place place = transport.place();
  Floats values = input_of(seed, place.rank, count_for(seed));
  const auto sum = start_sum(transport, values);
  if (seed % 2 == 0) {
    transport.run_in_background();
  }
  ASSERT_EQ(seed % 4 == 0 ? sum->watch() : sum->wait(), Reason::none);
  ASSERT_EQ(values, sum_in_rank_order(seed, place.ranks, values.size()));
}

void check_uneven_exchanges(Transport& transport, std::uint64_t seed) {
  const Place place = transport.place();
  const auto part = [&](Rank from, Rank to) {
    return input_of(seed + to, from, count_for(seed + from * 7 + to) / 4);
  };
  std::vector<Floats> given, dealt, gathered;
  std::vector<Input> inputs;
  std::vector<Output> dealt_outputs, gathered_outputs;
  for (Rank peer = 0; peer < place.ranks; ++peer) {
    inputs.emplace_back(bytes_of(given.emplace_back(part(place.rank, peer))));
    dealt_outputs.push_back(bytes_of(dealt.emplace_back(part(peer, place.rank).size())));
    gathered_outputs.push_back(bytes_of(gathered.emplace_back(part(peer, 0).size())));
  }
  auto collect = std::make_unique<Collect>(place, inputs[0]);
  auto& collected = collect->results();
  Pending deal(transport, {Op::scatter}, std::make_unique<Deal>(place, inputs, dealt_outputs));
  Pending share(transport, {Op::all_gather}, std::make_unique<Share>(place, inputs[0], gathered_outputs));
  Pending sparse(transport, {Op::sparse_all_reduce}, std::move(collect));
  for (Pending* pending : {&sparse, &deal, &share}) {
    EXPECT_EQ(pending->wait(), Reason::none);
  }
  for (Rank peer = 0; peer < place.ranks; ++peer) {
    ASSERT_EQ(dealt[peer], part(peer, place.rank));
    ASSERT_EQ(gathered[peer], part(peer, 0));
    ASSERT_TRUE(std::ranges::equal(collected[peer], gathered_outputs[peer]));
  }
}

void check_reduce_scatter(Transport& transport, std::uint64_t seed) {
  const Place place = transport.place();
  std::vector<Floats> given;
  std::vector<Input> inputs;
  for (Rank peer = 0; peer < place.ranks; ++peer) {
    inputs.emplace_back(
        bytes_of(given.emplace_back(input_of(seed + peer, place.rank, count_for(seed + peer) / 2))));
  }
  Floats result(given[place.rank].size());
  const Reducer sum(journal::DType::float32, journal::ReduceOp::sum);
  Pending pending(transport, {Op::reduce_scatter},
                  std::make_unique<ReduceScatter>(place, inputs, bytes_of(result), sum));
  ASSERT_EQ(pending.wait(), Reason::none);
  ASSERT_EQ(result, sum_in_rank_order(seed + place.rank, place.ranks, result.size()));
}

TEST(Transport, SeededCollectivesEqualThePlainReference) {
  for (int ranks = 1; ranks <= 5; ++ranks) {
    const auto body = [&](Transport& transport) {
      for (std::uint64_t seed = ranks * 100; seed < ranks * 100U + 24; ++seed) {
        SCOPED_TRACE(seed);
        check_all_reduce(transport, seed);
        check_uneven_exchanges(transport, seed);
        check_reduce_scatter(transport, seed);
      }
    };
    run_ranks(ranks, body, ranks == 4);
  }
}

TEST(Transport, MismatchedCallsFailAndExchangeNothing) {
  run_ranks(3, [](Transport& transport) {
    Floats values(transport.place().rank == 2 ? 100001 : 100000, 1);
    EXPECT_EQ(start_sum(transport, values)->wait(), Reason::mismatch);
    EXPECT_EQ(values, Floats(values.size(), 1));
    values.resize(1);
    EXPECT_EQ(start_sum(transport, values)->wait(), Reason::mismatch);
  });
}

TEST(Transport, RankThatLeavesFailsOnlyWhatItHasNotTakenPartIn) {
  run_ranks(3, [](Transport& transport) {
    Floats values(1, 1);
    EXPECT_EQ(start_sum(transport, values)->wait(), Reason::none);
    const Rank rank = transport.place().rank;
    if (rank == 2) {
      return;
    }
    const auto stranded = start_sum(transport, values);
    EXPECT_EQ(stranded->wait(), Reason::departed);
    EXPECT_EQ(Pending(transport, Op::recv, 2, 0, bytes_of(values)).wait(), Reason::departed);
    EXPECT_EQ(Pending(transport, rank == 0 ? Op::send : Op::recv, 1 - rank, 0, bytes_of(values)).wait(),
              Reason::none);
  });
}

TEST(Transport, TimeoutNamesTheMissingRankAndBreaksTheGroup) {
  std::latch timed_out(1);
  run_ranks(2, [&](Transport& transport) {
    Floats values(1, 1);
    if (transport.place().rank == 0) {
      const auto sum = start_sum(transport, values, {}, std::chrono::milliseconds(20));
      EXPECT_EQ(sum->wait(), Reason::timed_out);
      EXPECT_EQ(sum->failure.missing, std::vector<Rank>{1});
      timed_out.count_down();
    } else {
      timed_out.wait();
      EXPECT_EQ(start_sum(transport, values)->wait(), Reason::timed_out);
    }
  });
}

TEST(Transport, CallbackMayWaitForAFurtherCollective) {
  run_ranks(2, [](Transport& transport) {
    Floats values(50000, 1);
    const auto first = start_sum(transport, values, [&] {
      const auto second = start_sum(transport, values);
      transport.run_in_background();
      EXPECT_EQ(second->watch(), Reason::none);
    });
    transport.run_in_background();
    EXPECT_EQ(first->watch(), Reason::none);
    EXPECT_EQ(values, Floats(50000, 4));
  });
}

TEST(Transport, MessagesOfManyThreadsArriveInOrderBesideCollectives) {
  run_ranks(3, [](Transport& transport) {
    const Place place = transport.place();
    std::vector<std::jthread> threads;
    for (std::uint64_t tag = 0; tag < 3; ++tag) {
      threads.emplace_back([&, tag] {
        const Rank before = (place.rank + place.ranks - 1) % place.ranks;
        for (std::uint64_t seed = tag * 100; seed < tag * 100 + 30; ++seed) {
          Floats sent = input_of(seed, place.rank, count_for(seed) * 3);
          Floats received(sent.size());
          Pending send(transport, Op::send, (place.rank + 1) % place.ranks, tag, bytes_of(sent));
          Pending recv(transport, Op::recv, seed % 2 == 0 ? before : journal::kAnyRank, tag,
                       bytes_of(received));
          EXPECT_EQ(send.wait(), Reason::none);
          EXPECT_EQ(recv.wait(), Reason::none);
          EXPECT_EQ(recv.source, before);
          EXPECT_EQ(received, input_of(seed, before, sent.size()));
        }
      });
    }
    for (std::uint64_t seed = 0; seed < 30; ++seed) {
      check_all_reduce(transport, seed);
    }
  });
}

TEST(Transport, MessageLargerThanItsBufferIsRefused) {
  run_ranks(2, [](Transport& transport) {
    const Rank rank = transport.place().rank;
    Floats values(rank == 0 ? 8 : 4, static_cast<float>(rank));
    EXPECT_EQ(Pending(transport, rank == 0 ? Op::send : Op::recv, 1 - rank, 0, bytes_of(values)).wait(),
              Reason::mismatch);
    EXPECT_EQ(values, Floats(values.size(), static_cast<float>(rank)));
  });
}

TEST(Segment, HoldsAtMost16MiBForEachRank) {
  for (const int ranks : {1, 2, 7, 8, 64, kMaxRanks}) {
    EXPECT_LE(os::Mapping(Segment::create(ranks, true)).size(), ranks * (std::size_t{16} << 20U));
  }
  EXPECT_THROW(Segment::create(kMaxRanks + 1, true), std::invalid_argument);
}

}  // namespace
}  // namespace instep::collective
