// Two hosts of one rank, whose ledgers are compared by digests.

#include <gtest/gtest.h>

#include <csignal>

#include "instep/cluster/inquiry.hpp"
#include "instep/cluster/witness.hpp"
#include "judge/host.hpp"

namespace instep::cluster {
namespace {

using namespace std::chrono_literals;
using journal::DType;
using journal::Op;
using journal::Record;
using judge::kDefaultGroup;

class Exchange : public testing::Test {
 protected:
  Exchange() {
    for (judge::Ledger& ledger : ledgers) {
      ledger.join(0);
      ledger.join(1);
    }
    ranks.ledger_of = [this](Rank rank) -> judge::Ledger& { return ledgers[rank]; };
  }

  journal::Serial call(Rank rank, journal::Call what, int times = 1) {
    journal::Serial last{};
    for (; times > 0; --times) {
      last = ranks.write(rank, {.group = kDefaultGroup, .call = what});
    }
    return last;
  }

  void both_reduce(int times) {
    for (const Rank rank : {0, 1}) {
      call(rank, {.op = Op::all_reduce, .count = 8}, times);
    }
  }

  void round() {
    ranks.now = std::max(ranks.now + 1ms, inquiry.next_round());
    const std::vector<Probe> probes = inquiry.begin_round(ranks.now);
    for (const Rank rank : {0, 1}) {
      ranks.drain(rank);
      const WorldProbe question = probes[rank].worlds.size() > 1 ? probes[rank].worlds[1] : WorldProbe{1};
      const Report report{
          1,
          {answer(question, ledgers[rank], {rank, 1}, std::span(ranks.known).subspan(rank, 1), ranks.now)}};
      bytes += encode(report, ranks.now).size() + encode(probes[rank], ranks.now).size();
      details += question.testify ? 1 : 0;
      inquiry.add(rank, report);
    }
    Findings findings = inquiry.end_round(false);
    verdict = findings.ruling ? findings.ruling->verdict : verdict;
    warnings += findings.words.size();
  }

  Duration time_to_verdict() {
    const Time began = ranks.now;
    while (!verdict && ranks.now - began < 5s) {
      round();
    }
    return ranks.now - began;
  }

  judge::Host ranks{2};
  std::array<judge::Ledger, 2> ledgers{judge::Ledger(2, kDefaultGroup, 30min), {2, kDefaultGroup, 30min}};
  Inquiry inquiry{1, {2, 1}, {}};
  std::optional<judge::Verdict> verdict;
  std::size_t bytes = 0;
  std::size_t warnings = 0;
  int details = 0;
};

TEST_F(Exchange, TrafficDoesNotGrowWithTheRateOfCalls) {
  std::vector<std::size_t> traffic;
  for (const int calls_per_round : {1, 2000}) {
    for (int rounds = 0; rounds < 30; ++rounds) {
      both_reduce(calls_per_round);
      call(0, {.op = Op::send, .root = 1, .count = 4}, calls_per_round);
      call(1, {.op = Op::recv, .root = 0, .count = 4}, calls_per_round);
      round();
    }
    traffic.push_back(std::exchange(bytes, 0));
  }
  EXPECT_LT(traffic[1], traffic[0] * 5 / 4);  // the counts take another byte
  EXPECT_EQ(details, 0);
  round();
  round();
  EXPECT_EQ(ledgers[0].rank(0).open_calls + ledgers[1].rank(1).open_calls, 0);
}

TEST_F(Exchange, ASlowCallCostsNoDetailsAndALateRankFewAndFewer) {
  const auto wait_for = [&](Duration duration) {
    for (const Time end = ranks.now + duration; ranks.now < end;) {
      round();
    }
    return std::exchange(details, 0) / 2;
  };
  both_reduce(1);
  ranks.write(0, {.kind = Record::Kind::wait_began, .group = kDefaultGroup, .thread = 1000});
  round();
  EXPECT_EQ(wait_for(1500ms), 0);
  ranks.write(0, {.kind = Record::Kind::wait_ended, .thread = 1000});
  call(0, {.op = Op::barrier});
  EXPECT_LE(wait_for(10s), 12);
}

TEST_F(Exchange, AGroupThatIsDestroyedWithAnUnansweredRecvIsForgottenToo) {
  const journal::GroupId group{2};
  ranks.write(0, {.group = group, .call = {.op = Op::recv, .root = 1}});
  for (const Rank rank : {0, 1}) {
    ledgers[rank].add_group(group, "1", {0, 1}, 30min, 5);
    ranks.write(rank, {.kind = Record::Kind::closed, .group = group});
  }
  for (int rounds = 0; rounds < 80; ++rounds) {
    round();
  }
  EXPECT_EQ(ledgers[0].groups().size() + ledgers[0].rank(0).open_calls, 1);
  EXPECT_FALSE(verdict);
}

TEST_F(Exchange, OneDifferentCallAmongThousandsIsFoundWithinASecond) {
  both_reduce(12345);
  call(0, {.op = Op::all_reduce, .count = 8});
  call(1, {.op = Op::all_reduce, .count = 9});
  both_reduce(5000);
  EXPECT_LT(time_to_verdict(), 1s);
  EXPECT_EQ(verdict.value().summary,
            "ranks 0 and 1 are in different collectives (default group, call 12346)");
}

TEST_F(Exchange, AMismatchOutranksTheCrashThatItCausedHoweverManyCallsCameBefore) {
  both_reduce(5000);
  call(0, {.op = Op::all_reduce, .count = 8});
  call(1, {.op = Op::barrier});
  ranks.end(0, std::nullopt, SIGABRT);
  ranks.end(1, std::nullopt, SIGABRT);
  time_to_verdict();
  EXPECT_EQ(verdict.value().kind, judge::Kind::mismatch);
}

TEST_F(Exchange, DifferencesThatAreAllowedWarnOnceAndThenCostNoDetails) {
  for (int rounds = 0; rounds < 40; ++rounds) {
    details = rounds == 30 ? 0 : details;
    call(0, {.op = Op::broadcast, .dtype = DType::int32, .count = 8}, 100);
    call(1, {.op = Op::broadcast, .dtype = DType::float32, .count = 8}, 100);
    call(0, {.op = Op::send, .root = 1, .count = 4}, 100);
    call(1, {.op = Op::recv, .root = 0, .count = 5}, 100);
    round();
  }
  EXPECT_EQ(warnings, 1);
  EXPECT_EQ(details, 0);
  EXPECT_LT(ledgers[0].rank(0).open_calls, 1000);
  call(0, {.op = Op::barrier});
  call(1, {.op = Op::broadcast});
  time_to_verdict();
  EXPECT_EQ(verdict.value().kind, judge::Kind::mismatch);
}

TEST_F(Exchange, AWaitForACallBeyondTheDetailsStillShowsWhoHasLeft) {
  both_reduce(3);
  const journal::Serial last = call(0, {.op = Op::all_reduce, .count = 8}, 500);
  ranks.write(0, {.kind = Record::Kind::wait_began, .group = kDefaultGroup, .subject = last, .thread = 1000});
  ranks.end(1, 0);
  EXPECT_LT(time_to_verdict(), 1s);
  EXPECT_EQ(verdict.value().kind, judge::Kind::left);
}

TEST_F(Exchange, AGroupThatOneHostCannotFollowHoldsNoCallsOnTheOther) {
  ranks.write(0, {.kind = Record::Kind::withdrawn, .group = kDefaultGroup});
  for (int rounds = 0; rounds < 5; ++rounds) {
    both_reduce(10);
    round();
  }
  EXPECT_EQ(ledgers[1].rank(1).open_calls, 0);
  EXPECT_FALSE(verdict);
}

TEST_F(Exchange, GroupsThatAllHaveDestroyedAreForgotten) {
  const journal::GroupId group{2};
  for (const Rank rank : {0, 1}) {
    ledgers[rank].add_group(group, "1", {0, 1}, 30min, 5);
    ranks.write(rank, {.group = group});
    ranks.write(rank, {.kind = Record::Kind::closed, .group = group});
    for (int rounds = 0; rounds < 8; ++rounds) {
      round();
    }
    EXPECT_EQ(ledgers[0].groups().contains(group), rank == 0);
  }
  EXPECT_FALSE(verdict);
}

TEST(Wire, AVerdictSurvivesAndNoCutOfItIsAMessage) {
  judge::Verdict verdict{
      .kind = judge::Kind::left, .culprits = {1, 3, 5, 8}, .summary = std::string("a\0b", 3)};
  for (Rank rank = 0; rank < 8000; ++rank) {
    verdict.ranks.push_back({rank, rank == 3 ? "exited" : "barrier", "train.py", 7});
  }
  const std::string bytes = encode(FromCoordinator(Ruling{.verdict = verdict}), {});
  EXPECT_LT(bytes.size(), 100);
  const judge::Verdict back = std::get<Ruling>(decode_from_coordinator(bytes, {}).value()).verdict;
  const auto shown = [](const judge::Verdict& it) {
    return judge::format(
        it, [](const std::string& file, int) { return std::pair(file, file); }, "");
  };
  EXPECT_EQ(shown(back), shown(verdict));
  EXPECT_EQ(back.culprits, verdict.culprits);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(decode_from_coordinator(bytes.substr(0, size), {}));
  }
}

}  // namespace
}  // namespace instep::cluster
