#include "instep/journal/activity.hpp"

#include <gtest/gtest.h>

#include <thread>

#include "instep/journal/journal.hpp"

namespace instep::journal {
namespace {

constexpr std::chrono::milliseconds kNap{5};

TEST(Meter, WaitCountsWhileItLastsAndNoLonger) {
  Meter meter{};
  meter.claim(this_thread_id());
  const os::Time began = os::Clock::now();
  {
    const Meter::Wait wait(meter, Awaited::data);
    const Meter::Wait within(meter, Awaited::peers);
    std::this_thread::sleep_for(kNap);
    EXPECT_EQ(meter.read().awaited, Awaited::data);
    EXPECT_GE(meter.read().data, kNap);
  }
  const Activity after = meter.read();
  std::this_thread::sleep_for(kNap);
  EXPECT_FALSE(after.awaited);
  EXPECT_GE(after.data, kNap);
  EXPECT_LE(after.data, after.at - began);
  EXPECT_EQ(meter.read().data, after.data);
  EXPECT_EQ(after.peers, os::Duration{});
}

TEST(Meter, WaitOfAnotherThreadIsNotTheRanks) {
  Meter meter{};
  meter.claim(this_thread_id());
  std::thread([&] {
    const Meter::Wait prefetching(meter, Awaited::data);
    std::this_thread::sleep_for(kNap);
  }).join();
  EXPECT_EQ(meter.read().data, os::Duration{});
}

}  // namespace
}  // namespace instep::journal
