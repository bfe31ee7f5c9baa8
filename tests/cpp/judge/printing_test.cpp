// How a verdict reads.

#include <gtest/gtest.h>

#include "judge/scenario.hpp"

namespace instep::judge {
namespace {

TEST(Printing, AThousandRanksFitInTwentyFiveLinesThatShowTheCulprit) {
  Scenario job(1000);
  for (Rank rank = 0; rank < 999; ++rank) {
    job.play(std::to_string(rank) + " barrier async line=" + std::to_string(100 + rank));
  }
  EXPECT_EQ(job.play("999 gather; +300ms"), "mismatch, rank 999");
  Verdict verdict = job.said();
  verdict.summary += std::string(40, '\n');
  verdict.hint = std::string(40, '\n');
  const std::string text = format(
      verdict, [](const std::string& file, int) { return std::pair(file, "a\nb"); }, "c\nd");
  EXPECT_LE(std::ranges::count(text, '\n'), 25);
  EXPECT_TRUE(contains(text, "rank 999  gather"));
  EXPECT_TRUE(contains(text, "and 988 more ranks"));
}

TEST(Printing, ListsOfRanksAreShort) {
  EXPECT_EQ(name_ranks({0, 1, 2, 3, 7, 9}), "ranks 0-3, 7 and 9");
  EXPECT_EQ(name_ranks({0, 2, 4, 6, 8, 10, 12}), "ranks 0, 2, 4, 6, 8 and 2 more");
}

TEST(Printing, EscapeCodesAreMadeHarmlessInEveryPart) {
  const std::string nasty = "\x1b[2J\r\a\x9b\xc2\x9b";
  const Verdict verdict{.summary = nasty, .hint = nasty, .ranks = {{0, nasty, nasty, 1}}};
  const std::string text = format(
      verdict, [&](const std::string& file, int) { return std::pair(file, nasty); }, nasty);
  EXPECT_EQ(text.find_first_of("\x1b\r\a\x9b"), std::string::npos) << text;
}

TEST(Printing, TextIsCutBetweenCharactersAndStaysUtf8) {
  EXPECT_EQ(printable("größe 大小", 7), "größe 大...");
  EXPECT_EQ(printable("\xc2z\xe0\x80\x9b\xe5", 9), "?z????");
  EXPECT_EQ(printable(std::string(999, '\x80'), 2), "??...");
}

}  // namespace
}  // namespace instep::judge
