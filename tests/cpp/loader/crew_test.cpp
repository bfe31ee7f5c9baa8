// The workers here are objects in the test's own thread, so each test decides the order of events.

#include "instep/loader/crew.hpp"

#include <gtest/gtest.h>

#include <thread>

#include "instep/loader/worker.hpp"

namespace instep::loader {
namespace {

using namespace std::chrono_literals;

class Team {
 public:
  explicit Team(bool in_order, os::Duration timeout = {}) : crew(2, 2, in_order, timeout) {
    hire(0);
    hire(1);
    feed();
  }

  void hire(int number) {
    workers[number] = std::make_unique<Worker>(crew.hire(number), InstepPythonLayout{});
    crew.started(number);
  }

  void feed() {
    for (; crew.has_vacancy(); ++submitted_) {
      crew.submit(submitted_, std::to_string(submitted_));
    }
  }

  // Each of these answers one task with the task itself.
  void work(std::initializer_list<int> numbers) {
    for (const int number : numbers) {
      workers[number]->send(workers[number]->next_task().value_or("dismissed"), {});
    }
  }

  // All that can be given now. One call may return nothing only for a look at the workers.
  std::string take() {
    std::string given;
    while (crew.peek()) {
      if (const auto delivery = crew.take([](os::Bell&, os::Bell::Ticket, os::Time) {})) {
        EXPECT_EQ(delivery->message.bytes, std::to_string(delivery->number));
        given += delivery->message.bytes;
      }
    }
    return given;
  }

  Crew crew;
  std::array<std::unique_ptr<Worker>, 2> workers;

 private:
  std::int64_t submitted_ = 0;
};

TEST(Crew, InOrderASlowWorkerHoldsBackTheOthersBatches) {
  Team team(true);
  team.work({1, 1});
  EXPECT_EQ(team.take(), "");
  team.work({0});
  EXPECT_EQ(team.take(), "01");
  EXPECT_EQ(team.crew.schedule().turn(), 0);
  team.work({0});
  EXPECT_EQ(team.take(), "23");
}

TEST(Crew, OutOfOrderTheWorkerWithRoomGetsTheTasks) {
  Team team(false);
  team.work({1, 1});
  EXPECT_EQ(team.take(), "13");
  team.feed();
  team.work({1, 1, 0});
  EXPECT_EQ(team.take(), "045");
}

TEST(Crew, AReplacementMakesWhatWasNotGiven) {
  Team team(true);
  team.work({0, 1});
  EXPECT_EQ(team.take(), "01");
  team.feed();
  EXPECT_EQ(team.workers[0]->next_task(), "2");
  team.workers[0]->desk().position = 7;
  const Whereabouts at = team.crew.whereabouts(0);
  EXPECT_EQ(std::pair(at.number, at.position), std::pair(2L, 7L));
  team.hire(0);
  team.work({0, 0, 1});
  EXPECT_EQ(team.take(), "234");
}

TEST(Crew, ANewPassGetsNothingOfTheOneThatWasLeft) {
  Team team(true);
  team.work({0, 1});
  team.crew.begin_pass(1);
  team.feed();
  team.work({1});
  EXPECT_EQ(team.take(), "4");
  team.work({0});
  EXPECT_EQ(team.take(), "5");
}

TEST(Crew, ARetiredWorkerLosesItsTurn) {
  Team team(true);
  team.crew.retire(0);
  team.work({1, 1});
  EXPECT_EQ(team.take(), "13");
  team.feed();
  team.work({1, 1});
  EXPECT_EQ(team.take(), "45");
}

TEST(Crew, WorkersEndAfterTheLastTaskOrAtOnceWhenDismissed) {
  Team team(true);
  team.crew.finish_tasks();
  team.work({0, 0});
  EXPECT_EQ(team.workers[0]->next_task(), std::nullopt);
  team.crew.dismiss();
  EXPECT_EQ(team.workers[1]->next_task(), std::nullopt);
}

TEST(Crew, TheTimeoutSparesAWorkerThatIsStillBooting) {
  Team timed(true, 1ms);
  const Team untimed(true);
  timed.crew.hire(1);
  std::this_thread::sleep_for(2ms);
  EXPECT_TRUE(timed.crew.is_overdue(0));
  EXPECT_FALSE(timed.crew.is_overdue(1));
  EXPECT_FALSE(untimed.crew.is_overdue(0));
}

// The letter of the culprit after each failure, at these positions.
std::string culprits(Failure failure, std::initializer_list<std::int64_t> positions) {
  Blame blame;
  std::string letters;
  for (const std::int64_t position : positions) {
    letters += "-sb"[static_cast<int>(blame.after(failure, position))];
  }
  return letters;
}

TEST(Blame, ASampleIsGuiltyAfterTwoCrashesOrFiveKills) {
  EXPECT_EQ(culprits(Failure::crashed, {3, 3, 4, 4, 5, 5}), "-s-s-s");
  EXPECT_EQ(culprits(Failure::timed_out, {3, 4, 3}), "--s");
  EXPECT_EQ(culprits(Failure::killed, {3, 3, 3, 3, 3}), "----s");
}

TEST(Blame, ABatchIsGivenUpWhereNoSampleIsGuilty) {
  EXPECT_EQ(culprits(Failure::crashed, {0, 1, 2, -1, -1}), "---b-");
  EXPECT_EQ(culprits(Failure::killed, {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1}), "-----------b");
}

}  // namespace
}  // namespace instep::loader
