// What the relay shows, where, and in which order, while its sinks work.
#include <sys/ioctl.h>

#include <csignal>
#include <map>
#include <set>
#include <thread>

#include "relay_fixture.hpp"

namespace instep::supervisor::relay_test {
namespace {

using namespace std::chrono_literals;

std::set<std::string> entries(const char* folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    names.insert(entry.path().filename());
  }
  return names;
}

TEST_F(RelayTest, EachStreamReachesItsConsoleWithItsPrefixOnEveryLine) {
  Relay relay(out_.console.get(), err_.console.get());
  put(relay.open(Stream::out, {.prefix = "[0] "}), "one\n\ntwo\n");
  put(relay.open(Stream::err, {.prefix = "[1] "}), "three\n");
  relay.finish();
  EXPECT_EQ(out_.shown(), "[0] one\n[0] \n[0] two\n");
  EXPECT_EQ(err_.shown(), "[1] three\n");
}

TEST_F(RelayTest, LinesWrittenInPiecesNeverMixWhenBothStreamsShareAFile) {
  constexpr int kLines = 2000;
  {
    // Opened twice, as by `>log 2>log`, so two sinks would overwrite each other.
    Relay relay(create("console").get(), create("console").get());
    std::vector<std::jthread> ranks;
    for (const char letter : {'a', 'b', 'c', 'd'}) {
      ranks.emplace_back([letter, end = relay.open(letter < 'c' ? Stream::out : Stream::err, {})] {
        for (int line = 0; line < kLines; ++line) {
          put(end, std::string(3, letter));
          std::this_thread::yield();
          put(end, std::string(2, letter));
          put(end, "\n");
        }
      });
    }
  }
  std::map<std::string, int> counts;
  std::ifstream console(path("console"));
  for (std::string line; std::getline(console, line);) {
    ++counts[line];
  }
  EXPECT_EQ(counts, (std::map<std::string, int>{
                        {"aaaaa", kLines}, {"bbbbb", kLines}, {"ccccc", kLines}, {"ddddd", kLines}}));
}

TEST_F(RelayTest, AnUnfinishedLineWaitsAboutTwoSecondsOnAPipe) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto rank = relay.open(Stream::out, {});
  const auto start = os::Clock::now();
  put(rank, "loading");
  EXPECT_EQ(out_.read(7), "loading");
  EXPECT_GE(os::Clock::now() - start, 2s);
}

TEST_F(RelayTest, APromptShowsSoonOnATerminal) {
  const auto terminal = Screen::terminal();
  Relay relay(terminal.console.get(), terminal.console.get());
  const auto rank = relay.open(Stream::out, {});
  put(rank, "(Pdb) ");
  EXPECT_EQ(terminal.read(6, 1500ms), "(Pdb) ");
}

TEST_F(RelayTest, AnUnfinishedLinePassesAtOnceWhenItIsHugeOrItsStreamEnds) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto rank = relay.open(Stream::out, {});
  const std::string huge(64 << 10, 'x');
  put(rank, huge);
  EXPECT_EQ(out_.read(huge.size(), 1500ms), huge);
  put(relay.open(Stream::err, {}), "last");
  EXPECT_EQ(err_.read(4, 1500ms), "last");
}

TEST_F(RelayTest, AProgressBarPassesAtOnceAndIsEndedBeforeAnotherRanksLine) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto bar = relay.open(Stream::out, {.prefix = "0:"});
  const auto other = relay.open(Stream::out, {.prefix = "1:"});
  put(bar, "\r10%");
  EXPECT_EQ(out_.read(6, 1500ms), "0:\r10%");
  put(bar, "\r20%");
  EXPECT_EQ(out_.read(4, 1500ms), "\r20%");
  put(other, "hello\n");
  EXPECT_EQ(out_.read(9), "\n1:hello\n");
  put(bar, "\ndone\n");
  relay.finish();
  EXPECT_EQ(out_.shown(), "0:done\n");
}

TEST_F(RelayTest, EveryByteValuePassesUnchangedThroughATerminal) {
  std::string bytes;
  for (int value = 0; value < 256; ++value) {
    bytes += static_cast<char>(value);
  }
  const auto terminal = Screen::terminal();
  Relay relay(terminal.console.get(), err_.console.get());
  put(relay.open(Stream::out, {.log_file = path("log")}), bytes);
  relay.finish();
  EXPECT_EQ(terminal.read(bytes.size()), bytes);
  EXPECT_EQ(contents(path("log")), bytes);
}

TEST_F(RelayTest, OnlyAStreamShownOnATerminalGetsOneAndItFollowsTheWindowSize) {
  const auto terminal = Screen::terminal();
  winsize size{.ws_row = 31, .ws_col = 97};
  ASSERT_EQ(::ioctl(terminal.viewer.get(), TIOCSWINSZ, &size), 0);
  Relay relay(terminal.console.get(), err_.console.get());
  EXPECT_FALSE(::isatty(relay.open(Stream::err, {}).get()));
  EXPECT_FALSE(::isatty(relay.open(Stream::out, {.console = false}).get()));

  const auto rank = relay.open(Stream::out, {});
  const auto columns = [&] {
    winsize seen{};
    ::ioctl(rank.get(), TIOCGWINSZ, &seen);
    return seen.ws_col;
  };
  EXPECT_EQ(columns(), 97);
  size.ws_col = 60;
  ASSERT_EQ(::ioctl(terminal.viewer.get(), TIOCSWINSZ, &size), 0);
  put(rank, "\n");
  EXPECT_EQ(terminal.read(1), "\n");
  EXPECT_EQ(columns(), 60);
}

TEST_F(RelayTest, LogFilesAreMadeOnNeedAndAppendedToWithNoPrefix) {
  for (const char* text : {"first\n", "second"}) {
    Relay relay(out_.console.get(), err_.console.get());
    put(relay.open(Stream::out, {.console = false, .prefix = "0:", .log_file = path("a/b/log")}), text);
    relay.open(Stream::err, {.log_file = path("silent/log")});
  }
  EXPECT_EQ(contents(path("a/b/log")), "first\nsecond");
  EXPECT_FALSE(std::filesystem::exists(path("silent")));
  EXPECT_EQ(out_.shown(), "");
}

TEST_F(RelayTest, TheFilteredFileGetsWholeMatchingLinesWithTheirPrefix) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto rank =
      relay.open(Stream::out, {.prefix = "0:", .filtered_file = path("picked"), .filters = {"loss", "acc"}});
  put(rank, "noise\n\rlo");
  EXPECT_EQ(out_.read(13), "0:noise\n0:\rlo");
  put(rank, "ss 1\nmore noise\nacc 2");
  relay.finish();
  EXPECT_EQ(contents(path("picked")), "0:\rloss 1\n0:acc 2\n");
}

TEST_F(RelayTest, InstepsOwnLinesComeExactlyWhereTheyWereSaid) {
  for (const Screen& screen : {Screen::pipe(), Screen::terminal()}) {
    Relay relay(screen.console.get(), screen.console.get());
    const auto rank = relay.open(Stream::out, {});
    std::string expected;
    for (int round = 0; round < 100; ++round) {
      put(rank, "whole\nopen");
      relay.say("instep: notice");
      expected += "whole\nopen\ninstep: notice\n";
    }
    EXPECT_EQ(screen.read(expected.size()), expected);
  }
}

TEST_F(RelayTest, DivertedErrorsGoToTheAftermathFileAndStillToTheLog) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto errors = relay.open(Stream::err, {.log_file = path("log"), .aftermath_file = path("after")});
  const auto prints = relay.open(Stream::out, {.aftermath_file = path("after")});
  put(errors, "cause");
  relay.divert_errors(true);
  put(errors, "echo\n");
  put(prints, "print\n");
  put(relay.open(Stream::err, {.aftermath_file = path("late")}), "late echo\n");
  relay.say("verdict\n");
  relay.divert_errors(false);
  put(errors, "next group\n");
  relay.finish();
  EXPECT_EQ(err_.shown(), "cause\nverdict\nnext group\n");
  EXPECT_EQ(out_.shown(), "print\n");
  EXPECT_EQ(contents(path("after")), "echo\n");
  EXPECT_EQ(contents(path("late")), "late echo\n");
  EXPECT_EQ(contents(path("log")), "causeecho\nnext group\n");
}

TEST_F(RelayTest, ADivertedStreamWithNoAftermathFileStaysOnTheConsole) {
  Relay relay(out_.console.get(), err_.console.get());
  relay.divert_errors(true);
  put(relay.open(Stream::err, {}), "kept\n");
  relay.finish();
  EXPECT_EQ(err_.shown(), "kept\n");
}

TEST_F(RelayTest, WhatIsSaidAfterFinishIsStillShown) {
  {
    Relay relay(out_.console.get(), err_.console.get());
    relay.finish();
    relay.say("late");
  }
  EXPECT_EQ(err_.shown(), "late\n");
}

TEST_F(RelayTest, AnIdleRelayDoesNotRun) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto rank = relay.open(Stream::out, {});
  put(relay.open(Stream::out, {}), "ended\n");
  EXPECT_EQ(out_.read(6), "ended\n");
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(500ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
}

TEST_F(RelayTest, NoDescriptorSurvivesAnExec) {
  const auto terminal = Screen::terminal();
  const auto before = entries("/proc/self/fd");
  const os::Descriptor listing(::open("/dev/null", O_RDONLY | O_CLOEXEC));  // takes the number just listed
  Relay relay(terminal.console.get(), err_.console.get());
  const auto prints = relay.open(Stream::out, {.log_file = path("log")});
  const auto errors = relay.open(Stream::err, {});
  put(prints, "line\n");
  while (contents(path("log")).empty()) {
    std::this_thread::sleep_for(1ms);
  }
  int checked = 0;
  for (const auto& name : entries("/proc/self/fd")) {
    if (const int flags = ::fcntl(std::stoi(name), F_GETFD); flags >= 0 && !before.contains(name)) {
      EXPECT_TRUE(flags & FD_CLOEXEC) << std::filesystem::read_symlink("/proc/self/fd/" + name);
      ++checked;
    }
  }
  EXPECT_GE(checked, 9);
}

TEST_F(RelayTest, ItsThreadsBlockSignalsAndItsCallerDoesNot) {
  const auto blocks_sigterm = [](const std::string& task) {
    const std::string status = contents("/proc/self/task/" + task + "/status");
    return (std::stoull(status.substr(status.find("SigBlk:") + 7), nullptr, 16) >> (SIGTERM - 1) & 1) != 0;
  };
  std::thread([] {}).join();  // A sanitizer starts a thread of its own along with the first.
  const auto before = entries("/proc/self/task");
  const Relay relay(out_.console.get(), err_.console.get());
  std::this_thread::sleep_for(100ms);  // Any thread has them blocked until it has started.
  int threads = 0;
  for (const auto& task : entries("/proc/self/task")) {
    if (!before.contains(task)) {
      EXPECT_TRUE(blocks_sigterm(task));
      ++threads;
    }
  }
  EXPECT_EQ(threads, 4);
  EXPECT_FALSE(blocks_sigterm(std::to_string(::gettid())));
}

}  // namespace
}  // namespace instep::supervisor::relay_test
