// What the relay does when a sink is slow, stuck, closed or full.
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "instep/supervisor/output/outlet.hpp"
#include "relay_fixture.hpp"

namespace instep::supervisor::relay_test {
namespace {

using namespace std::chrono_literals;

// Far more than the queue and the pipes hold.
std::string flood(char letter = 'x') {
  std::string text;
  for (int line = 0; text.size() < (std::size_t{2} << 20); ++line) {
    text += std::to_string(line) + std::string(90, letter) + "\n";
  }
  return text;
}

std::future<void> put_aside(os::Descriptor end, const std::string& text) {
  return std::async(std::launch::async, [&text, rank = std::move(end)] { put(rank, text); });
}

TEST_F(RelayTest, ASlowConsoleHoldsItsRanksBackAndLosesNothing) {
  const std::string first = flood('a');
  const std::string second = flood('b');
  Relay relay(out_.console.get(), err_.console.get());
  const auto one = put_aside(relay.open(Stream::out, {}), first);
  const auto other = put_aside(relay.open(Stream::out, {}), second);

  // Less than a page in all, for longer than a stuck sink is given and than a line is held.
  std::string shown;
  for (int sip = 0; sip < 13; ++sip) {
    shown += out_.read(10);
    std::this_thread::sleep_for(500ms);
  }
  EXPECT_EQ(one.wait_for(0s), std::future_status::timeout);
  put(relay.open(Stream::err, {}), "not held\n");
  EXPECT_EQ(err_.read(9), "not held\n");

  std::istringstream lines(shown + out_.read(first.size() + second.size() - shown.size()));
  std::array<std::string, 2> sorted;
  for (std::string line; std::getline(lines, line);) {
    sorted.at(line.ends_with('a') ? 0 : 1) += line + "\n";
  }
  EXPECT_TRUE(sorted[0] == first);
  EXPECT_TRUE(sorted[1] == second);
  EXPECT_EQ(relay.dropped_bytes(), 0);
}

TEST_F(RelayTest, AConsoleWithNonBlockingSetLosesNothingAndOthersAreLeftBlocking) {
  ASSERT_EQ(::fcntl(out_.console.get(), F_SETFL, O_NONBLOCK), 0);
  const std::string text = flood();
  Relay relay(out_.console.get(), err_.console.get());
  const auto rank = put_aside(relay.open(Stream::out, {}), text);
  std::this_thread::sleep_for(100ms);
  EXPECT_TRUE(out_.read(text.size()) == text);
  EXPECT_FALSE(::fcntl(err_.console.get(), F_GETFL) & O_NONBLOCK);
}

TEST_F(RelayTest, AStuckConsoleLetsTheRanksGoOnAndCountsWhatItLost) {
  const std::string text = flood();
  const auto start = os::Clock::now();
  {
    Relay relay(out_.console.get(), err_.console.get());
    put(relay.open(Stream::out, {.log_file = path("log")}), text);
    EXPECT_GE(os::Clock::now() - start, 5s);
    relay.say("verdict");
    relay.finish();
    EXPECT_EQ(relay.dropped_bytes(), text.size() - output::unread_bytes(out_.viewer.get()));
  }
  EXPECT_LT(os::Clock::now() - start, 9500ms);  // Neither `finish` nor the destructor waited again.
  EXPECT_TRUE(contents(path("log")) == text);
  EXPECT_EQ(err_.shown(),
            "instep: stdout took no output for 5 s, so output meant for it is dropped\nverdict\n");
}

TEST_F(RelayTest, AConsoleThatWakesUpAgainShowsWhatWasSaidAndWhatComesNext) {
  Relay relay(out_.console.get(), err_.console.get());
  const auto rank = relay.open(Stream::err, {});
  put(rank, flood());
  relay.say("verdict");
  EXPECT_GT(relay.dropped_bytes(), 0);
  std::string shown;
  for (std::string more; !shown.ends_with("\nverdict\n"); shown += more) {
    more = err_.read(1);
    ASSERT_FALSE(more.empty());
    more += err_.shown();
  }
  EXPECT_EQ(occurrences(shown, "\ninstep: stderr took no output for 5 s"), 1);
  put(rank, "again\n");
  EXPECT_EQ(err_.read(6), "again\n");
}

TEST_F(RelayTest, FinishGivesUpOnALogFileThatNeverOpens) {
  ASSERT_EQ(::mkfifo(path("log").c_str(), 0600), 0);
  {
    Relay relay(out_.console.get(), err_.console.get());
    put(relay.open(Stream::out, {.log_file = path("log")}), "line\n");
    relay.finish();
    EXPECT_EQ(relay.dropped_bytes(), 5);
  }
  EXPECT_EQ(out_.shown(), "line\n");
  EXPECT_EQ(occurrences(err_.shown(), "log files took no output"), 1);
  EXPECT_EQ(contents(path("log")), "line\n");  // frees the thread that was left behind
}

TEST_F(RelayTest, AClosedConsoleGetsOneNoticeAndHoldsNobodyBack) {
  const std::string text = flood();
  out_.viewer.close();
  Relay relay(out_.console.get(), err_.console.get());
  put(relay.open(Stream::out, {}), text);
  relay.finish();
  EXPECT_EQ(relay.dropped_bytes(), text.size());
  EXPECT_EQ(err_.shown(),
            "instep: cannot write to stdout (Broken pipe), so output meant for it is dropped\n");
}

TEST_F(RelayTest, AConsoleThatWasNeverOpenIsTreatedAsClosed) {
  const int number = out_.console.get();
  out_.console.close();
  Relay relay(number, err_.console.get());
  put(relay.open(Stream::out, {}), "8 bytes\n");
  relay.finish();
  EXPECT_EQ(occurrences(err_.shown(), "cannot write to stdout (Bad file descriptor)"), 1);
}

TEST_F(RelayTest, AFullDiskGetsOneNoticeAndSparesTheOtherLogs) {
  const std::string text = flood();
  Relay relay(out_.console.get(), err_.console.get());
  put(relay.open(Stream::out, {.console = false, .log_file = "/dev/full"}), text);
  put(relay.open(Stream::out, {.console = false, .log_file = path("log")}), "kept\n");
  relay.finish();
  EXPECT_EQ(relay.dropped_bytes(), text.size());
  EXPECT_EQ(contents(path("log")), "kept\n");
  EXPECT_EQ(occurrences(err_.shown(), "cannot write to /dev/full (No space left on device)"), 1);
}

TEST_F(RelayTest, SayAndFinishReturnWhileAStrayProcessKeepsWriting) {
  for (const Screen& screen : {Screen::pipe(), Screen::terminal()}) {
    std::atomic<bool> done = false;
    std::atomic<bool> verdict_shown = false;
    Relay relay(screen.console.get(), screen.console.get());
    const std::jthread stray([&, end = relay.open(Stream::out, {})] {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);
      while (::write(end.get(), "noise\n", 6) > 0) {
      }
    });
    std::jthread viewer([&] {
      std::string shown;
      while (!done) {
        shown += screen.read(4096, 10ms);
      }
      verdict_shown =
          (shown + screen.read(std::size_t{1} << 20, 100ms)).find("\nverdict\n") != std::string::npos;
    });
    std::this_thread::sleep_for(100ms);
    relay.say("\nverdict");
    relay.finish();
    done = true;
    viewer.join();
    EXPECT_TRUE(verdict_shown);
  }
}

}  // namespace
}  // namespace instep::supervisor::relay_test
