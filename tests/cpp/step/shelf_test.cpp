#include "instep/step/shelf.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

namespace instep::step {
namespace {

using Texts = std::vector<std::string>;

void put_parts(Shelf& shelf, Point point, bool at_vote, const std::vector<std::string_view>& parts) {
  shelf.put(point, point / 2, at_vote, parts);
}

// Such as "point 3: a,b" for each record, in order.
Texts contents(const Shelf& shelf) {
  Texts texts;
  for (const OwnRecord& record : Shelf::read(shelf.descriptor())) {
    EXPECT_EQ(record.step_count, record.point / 2);
    std::string& text = texts.emplace_back(record.at_vote ? "vote " : "point ");
    text += std::to_string(record.point) + ":";
    for (const std::string& part : record.parts) {
      text += " " + part;
    }
  }
  std::ranges::sort(texts);
  return texts;
}

off_t bytes_of(const Shelf& shelf) {
  struct stat facts {};
  EXPECT_EQ(fstat(shelf.descriptor(), &facts), 0);
  return facts.st_size;
}

TEST(Shelf, ItKeepsTheLastTwoPointsAndTheLastVote) {
  Shelf shelf;
  EXPECT_EQ(contents(shelf), Texts{});
  for (Point point = 1; point <= 3; ++point) {
    put_parts(shelf, point, false, {std::string(4 - point, 'p'), "", "x"});
    put_parts(shelf, point, true, {"v"});
  }
  EXPECT_EQ(contents(shelf), (Texts{"point 2: pp  x", "point 3: p  x", "vote 3: v"}));
}

TEST(Shelf, ARecordThatOutgrowsItsPlaceLeavesTheOthersAlone) {
  Shelf shelf;
  put_parts(shelf, 1, false, {"a"});
  put_parts(shelf, 2, false, {"b"});
  put_parts(shelf, 2, true, {"c"});
  const std::string large(1 << 20, 'L');
  put_parts(shelf, 3, false, {large, "end"});
  EXPECT_TRUE(contents(shelf) == (Texts{"point 2: b", "point 3: " + large + " end", "vote 2: c"}));
}

TEST(Shelf, APartThatIsRepeatedIsNotWrittenAgain) {
  Shelf shelf;
  put_parts(shelf, 1, false, {"aa", "bb", "cc"});
  shelf.put(3, 1, false, std::vector<std::string_view>{"xx", "??", "zz"}, 0b010);
  EXPECT_EQ(contents(shelf), Texts{"point 3: xx bb zz"});
}

TEST(Shelf, ARepeatedPartIsWrittenWhenItHasToMove) {
  const std::string large(1 << 20, 'L');
  for (const Texts& next :
       {Texts{"a", "bb"}, Texts{"aa", "bb", "cc"}, Texts{"aa", "bb", large}, Texts{large, "bb"}}) {
    Shelf shelf;
    Shelf fresh;
    const std::vector<std::string_view> parts(next.begin(), next.end());
    put_parts(shelf, 1, false, {"aa", "bb"});
    shelf.put(3, 1, false, parts, 0b010);
    put_parts(fresh, 3, false, parts);
    EXPECT_TRUE(contents(shelf) == contents(fresh)) << parts.size() << " parts";
  }
}

TEST(Shelf, RecordsThatGrowInEveryStepTakeRoomInProportionToTheLast) {
  Shelf shelf;
  std::string part;
  for (Point point = 1; point <= 1000; ++point) {
    put_parts(shelf, point, false, {part.append(100, 'x')});
  }
  EXPECT_LT(bytes_of(shelf), 12 * std::ssize(part));
}

// The second part cannot be read, so the writer dies with the first one in place.
void die_in_write(Shelf& shelf, Point point, std::size_t bytes) {
  const pid_t writer = fork();
  if (writer == 0) {
    (void)std::signal(SIGSEGV, [](int) { _exit(7); });
    const void* unreadable = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    put_parts(shelf, point, false, {"new", {static_cast<const char*>(unreadable), bytes}});
    _exit(0);
  }
  int status = 0;
  ASSERT_EQ(waitpid(writer, &status, 0), writer);
  ASSERT_EQ(WEXITSTATUS(status), 7);
}

TEST(Shelf, ATornRecordIsAbsentAndTheOneBeforeStays) {
  for (const std::size_t bytes : {3, 1 << 20}) {
    Shelf shelf;
    put_parts(shelf, 1, false, {"old", "old"});
    put_parts(shelf, 2, false, {"last"});
    die_in_write(shelf, 3, bytes);
    EXPECT_EQ(contents(shelf), Texts{"point 2: last"});
  }
}

TEST(Shelf, AReaderSeesOnlyWholeRecordsWhileTheOwnerWrites) {
  Shelf shelf;
  const auto part_at = [](Point point) { return std::string(50000 + point % 7, static_cast<char>(point)); };
  const std::jthread owner([&](const std::stop_token& stop) {
    for (Point point = 1; !stop.stop_requested(); ++point) {
      put_parts(shelf, point, false, {part_at(point)});
    }
  });
  for (int seen = 0; seen < 1000;) {
    for (const OwnRecord& record : Shelf::read(shelf.descriptor())) {
      ASSERT_TRUE(record.parts == Texts{part_at(record.point)}) << record.point;
      ++seen;
    }
  }
}

using Shelves = std::vector<std::vector<OwnRecord>>;
using Indices = std::vector<std::size_t>;

TEST(Recovery, ItGoesOnAtTheLatestPointThatAllRanksHaveWithTheDonorsSteps) {
  const Shelves ranks{{{6, 3}, {7, 3}}, {{6, 3}, {5, 3}}, {{5, 3}, {6, 3}}};
  EXPECT_EQ(plan_recovery(ranks, 3).value().point, 6U);
  EXPECT_EQ(plan_recovery(ranks, 3).value().records, (Indices{0, 0, 1}));
  EXPECT_EQ(plan_recovery(Shelves{{{5, 3}, {6, 3}}, {{5, 3}, {6, 3}}}, 3).value().point, 6U);
  EXPECT_FALSE(plan_recovery(ranks, 4));
}

TEST(Recovery, AVoteStandsInForThePointAfterItsStepOnlyIfTheDonorHasThatStep) {
  const Shelves ranks{{{5, 3}, {6, 4}, {5, 3, true}}, {{5, 3}, {5, 3, true}}};
  EXPECT_EQ(plan_recovery(ranks, 4).value().records, (Indices{1, 1}));
  EXPECT_EQ(plan_recovery(ranks, 3).value().records, (Indices{0, 0}));
}

TEST(Recovery, AVoteForALostStepStandsInForNothing) {
  EXPECT_EQ(plan_recovery(Shelves{{{5, 3}, {6, 3}}, {{5, 3}, {5, 3, true}}}, 3).value().point, 5U);
}

TEST(Recovery, VotesAloneMakeNoResumePoint) {
  EXPECT_FALSE(plan_recovery(Shelves{{{5, 3, true}}, {{5, 3, true}}}, 4));
}

}  // namespace
}  // namespace instep::step
