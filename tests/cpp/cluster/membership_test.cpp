// Hosts that come and go, against the coordinator.

#include <gtest/gtest.h>

#include "cluster/modelled_job.hpp"

namespace instep::cluster {
namespace {

using Names = std::vector<std::string>;
using judge::Kind;

Names hosts_now(const ModelledHost& host) { return host.heard<Plan>().back().hosts; }

auto with_node_rank(int rank) {
  return [rank](Settings& settings) { settings.node_rank = rank; };
}

void start_with_job(ModelledJob& job, int hosts) {
  job.add(hosts);
  job.hosts[0].pulse.has_job = true;
  job.run_for(6s);
  ASSERT_EQ(job.hosts[0].heard<Plan>().size(), 1);
}

TEST(Membership, HostsTakeTheirNodeRanksAndAreToldWhoIsMissing) {
  ModelledJob job(4, 4);
  job.add(with_node_rank(0));
  job.add(with_node_rank(3));
  job.run_for(2s);
  EXPECT_EQ(job.hosts[1].heard<Roll>().at(0).text,
            "waiting for hosts; 2 of 4 hosts have come: host0 and host1; node ranks 1 and 2 are missing");
  job.add(with_node_rank(2));
  const ModelledHost& twin = job.add(with_node_rank(2));
  job.run_for(2s);
  EXPECT_TRUE(job.hosts[0].heard<Plan>().empty());
  job.add(with_node_rank(1));
  job.run_for(1s);
  EXPECT_EQ(hosts_now(job.hosts[1]), (Names{"host0", "host4", "host2", "host1"}));
  EXPECT_EQ(twin.heard<Roll>().back().text, "another host has node rank 2; this one waits as a spare");
}

TEST(Membership, HostsThatNeverComeAreAVerdict) {
  ModelledJob job(3, 3);
  job.add(2);
  job.run_for(601s);
  EXPECT_EQ(job.hosts[1].heard<Ruling>().at(0).verdict.kind, Kind::absent);
  EXPECT_EQ(job.hosts[1].heard<End>().at(0).status, 1);
}

TEST(Membership, AHostThatDiffersIsToldHowAndTheJobWaitsForAnother) {
  ModelledJob job(2, 2);
  job.add();
  const ModelledHost& other = job.add([](Settings& it) { it.terms = {{"torch", "2.12\x1b[2J"}}; });
  job.run_for(1s);
  EXPECT_EQ(other.heard<Refusal>().at(0).reason,
            "host1 cannot join, since it differs from the coordinator:\n"
            "  torch: 2.12?[2J on host1, but 2.11 on host0");
  job.add();
  job.run_for(1s);
  EXPECT_EQ(hosts_now(job.hosts[0]), (Names{"host0", "host2"}));
}

TEST(Membership, ASilentHostIsUnreachableSoonerWithAJob) {
  for (const bool has_job : {true, false}) {
    ModelledJob job(2, 2, 4);
    job.add(2);
    job.hosts[1].pulse.has_job = has_job;
    job.run_for(2s);
    job.hosts[1].cut_off = true;
    job.run_for(has_job ? 9s : 59s);
    EXPECT_FALSE(job.hosts[0].ruled_at);
    EXPECT_FALSE(job.hosts[1].delegate.silence(job.now));
    job.run_for(1500ms);
    const judge::Verdict verdict = job.hosts[0].heard<Ruling>().at(0).verdict;
    EXPECT_EQ(verdict.kind, Kind::unreachable);
    EXPECT_EQ(verdict.culprits, (std::vector{4, 5, 6, 7}));
    EXPECT_TRUE(job.hosts[1].delegate.silence(job.now));
    EXPECT_FALSE(job.hosts[0].delegate.silence(job.now));
  }
}

TEST(Membership, AShortSilenceCostsNothing) {
  ModelledJob job(2, 2);
  start_with_job(job, 2);
  job.hosts[1].cut_off = true;
  job.run_for(8s);
  job.hosts[1].cut_off = false;
  job.run_for(30s);
  EXPECT_FALSE(job.hosts[0].ruled_at);
  EXPECT_EQ(job.hosts[0].heard<Roll>().at(0).text, "waiting for an answer from host1");
}

TEST(Membership, AHostWhoseReportIsLostDoesNotHoldUpTheJobForEver) {
  ModelledJob job(2, 2);
  start_with_job(job, 2);
  job.report = [](const ModelledHost& host, const Probe& probe) {
    return Report{host.place == 0 ? probe.generation : 0};
  };
  job.run_for(11s);
  EXPECT_EQ(job.hosts[0].heard<Ruling>().at(0).verdict.culprits, std::vector{1});
  EXPECT_EQ(job.hosts[0].heard<Roll>().size(), 1);
}

TEST(Membership, ASpareTakesThePlaceOfALostHost) {
  ModelledJob job(3, 3);
  start_with_job(job, 4);
  job.hosts[1].cut_off = true;
  job.run_for(12s);
  EXPECT_EQ(hosts_now(job.hosts[2]), (Names{"host0", "host3", "host2"}));
  EXPECT_EQ(job.hosts[2].heard<Plan>().back().restarts, 1);
}

TEST(Membership, AnElasticJobShrinksAndTakesTheHostBackWhenItWakes) {
  ModelledJob job(1, 3);
  job.restarts = false;
  start_with_job(job, 3);
  job.hosts[1].cut_off = true;
  job.run_for(12s);
  EXPECT_EQ(hosts_now(job.hosts[2]), (Names{"host0", "host2"}));
  job.hosts[1].cut_off = false;
  job.run_for(2s);
  EXPECT_EQ(job.hosts[1].heard<Ruling>().at(0).verdict.kind, Kind::unreachable);
  EXPECT_EQ(job.hosts[2].heard<Order>().back().kind, Order::Kind::pause);
  EXPECT_EQ(hosts_now(job.hosts[1]), (Names{"host0", "host2", "host1"}));
  EXPECT_EQ(job.hosts[1].heard<Plan>().back().restarts, 0);
  EXPECT_EQ(job.generations_in_store, (std::vector<Generation>{1, 2, 3}));
}

TEST(Membership, HostsThatAreCutOffTogetherShareOneVerdict) {
  ModelledJob job(2, 4);
  start_with_job(job, 4);
  job.hosts[2].cut_off = job.hosts[3].cut_off = true;
  job.run_for(30s);
  ASSERT_EQ(job.hosts[1].heard<Ruling>().size(), 1);
  EXPECT_EQ(job.hosts[1].heard<Ruling>()[0].verdict.summary,
            "hosts host2 and host3 have not answered for 10 s");
  EXPECT_EQ(hosts_now(job.hosts[1]), (Names{"host0", "host1"}));
}

TEST(Membership, ASignalGoesToAllRanksAndEndsTheJobUnlessItsHostCanBeSpared) {
  for (const auto& [host, signal, goes_on] :
       {std::tuple(2, SIGTERM, true), std::tuple(2, SIGINT, false), std::tuple(0, SIGTERM, false)}) {
    ModelledJob job(2, 3);
    start_with_job(job, 3);
    job.hosts[host].pulse.signal = signal;
    job.hosts[host].pulse.stage = Pulse::Stage::stopping;
    job.run_for(1s);
    job.hosts[host].pulse.stage = Pulse::Stage::over;
    job.run_for(1s);
    EXPECT_EQ(job.hosts[1].heard<Order>().at(0).signal, signal);
    EXPECT_EQ(job.hosts[1].heard<Plan>().size(), goes_on ? 2 : 1);
    EXPECT_TRUE(goes_on || job.hosts[1].heard<End>().at(0).status == 128 + signal);
    EXPECT_FALSE(job.hosts[1].ruled_at);
  }
}

TEST(Membership, TheJobEndsOnlyWhenAllHostsHaveFinished) {
  ModelledJob job(2, 2);
  start_with_job(job, 2);
  job.hosts[0].pulse.stage = Pulse::Stage::over;
  job.run_for(100s);
  EXPECT_TRUE(job.hosts[0].heard<End>().empty());
  job.hosts[1].pulse.stage = Pulse::Stage::over;
  job.run_for(1s);
  EXPECT_EQ(job.hosts[0].heard<End>().at(0).status, 0);
}

TEST(Membership, AHostThatGoesAfterItsRanksHaveFinishedIsNoFault) {
  for (const bool by_signal : {false, true}) {
    ModelledJob job(2, 2);
    start_with_job(job, 2);
    job.hosts[1].pulse.stage = Pulse::Stage::over;
    job.hosts[1].pulse.signal = by_signal ? SIGTERM : 0;
    job.run_for(1s);
    if (by_signal) {
      job.hosts[1].delegate.send(Farewell{}, job.now);
      job.run_for(1s);
    }
    job.hosts[1].cut_off = true;
    job.run_for(60s);
    job.hosts[0].pulse.stage = Pulse::Stage::over;
    job.run_for(1s);
    EXPECT_FALSE(job.hosts[0].ruled_at);
    EXPECT_TRUE(job.hosts[0].heard<Order>().empty());
    EXPECT_EQ(job.hosts[0].heard<End>().at(0).status, 0);
  }
}

TEST(Membership, AHostThatFailsByItselfIsNamedAlsoToASpare) {
  ModelledJob job(2, 2);
  job.restarts = false;
  start_with_job(job, 3);
  job.hosts[1].pulse = {.generation = 1, .stage = Pulse::Stage::stopping, .status = 1};
  job.hosts[1].delegate.show(job.hosts[1].pulse, job.now);
  job.hosts[1].delegate.send(Farewell{}, job.now);
  job.run_for(1s);
  EXPECT_EQ(job.hosts[0].heard<Ruling>().at(0).verdict.summary, "host host1 has left the job");
  EXPECT_EQ(job.hosts[2].heard<End>().at(0).reason, "the job has failed: host host1 has left the job");
}

TEST(Membership, AnEndedJobWaitsForFarewellsAndAdmitsNoHostOfTheNextLaunch) {
  ModelledJob job(2, 2);
  start_with_job(job, 2);
  job.hosts[0].pulse.stage = job.hosts[1].pulse.stage = Pulse::Stage::over;
  job.run_for(1s);
  const ModelledHost& next = job.add();
  job.run_for(6s);
  EXPECT_FALSE(job.coordinator.is_done(job.now));
  EXPECT_FALSE(next.delegate.is_admitted());
  job.hosts[1].delegate.send(Farewell{}, job.now);
  job.run_for(100ms);
  EXPECT_TRUE(job.coordinator.is_done(job.now));
}

TEST(Membership, AJobGrowsOnlyAtAPauseWhichItCanRefuse) {
  ModelledJob job(2, 4);
  start_with_job(job, 2);
  job.add();
  job.run_for(1s);
  job.hosts[1].pulse = {.generation = 1, .status = 1, .verdict = Kind::killed};
  job.run_for(1s);
  EXPECT_EQ(job.hosts[0].heard<Plan>().at(1).hosts.size(), 2);
  job.run_for(6s);
  EXPECT_EQ(job.hosts[0].heard<Plan>().at(2).hosts.size(), 3);
}

TEST(Security, AHostWithAnotherTokenIsNeverAdmittedAndLearnsWhy) {
  ModelledJob job(2, 2);
  job.add();
  const ModelledHost& stranger = job.add([](Settings& it) { it.sign = signer(2); });
  job.run_for(5s);
  EXPECT_TRUE(job.hosts[0].heard<Plan>().empty());
  EXPECT_TRUE(stranger.delegate.has_wrong_token(job.now));
  EXPECT_EQ(job.coordinator.wastebasket().take(job.now).at(Flaw::unsigned_letter), 1);
}

TEST(Security, AForgedAnswerDoesNotTurnAHostAway) {
  ModelledJob job(2, 2);
  job.add(2);
  job.deliver(2, seal({kCoordinator, 2, 5, 1}, encode(FromCoordinator(Challenge{}), job.now), signer(2)));
  job.run_for(5s);
  EXPECT_FALSE(job.hosts[1].delegate.has_wrong_token(job.now));
  EXPECT_EQ(job.hosts[1].heard<Plan>().size(), 1);
}

TEST(Security, GarbageAndOversizedAndForgedAndReplayedLettersHaveNoEffect) {
  ModelledJob job(2, 2);
  start_with_job(job, 2);
  const std::vector<std::string> overheard = job.letters_to_coordinator;
  for (const std::string& letter : overheard) {
    job.deliver(kCoordinator, letter);
    job.deliver(2, letter);
  }
  const std::string farewell = encode(FromHost(Farewell{}), job.now);
  job.deliver(kCoordinator, seal({2, kCoordinator, 77, 1U << 30U}, farewell, signer(2)));
  job.deliver(kCoordinator, seal({2, kCoordinator, 76, 1U << 30U}, farewell, signer(1)));  // an earlier job's
  job.deliver(kCoordinator, "hello");
  job.deliver(kCoordinator, std::string(kMaxLetterBytes + 1, 'x'));
  job.run_for(30s);
  EXPECT_EQ(job.coordinator.wastebasket().take(job.now),
            (std::map<Flaw, std::uint64_t>{{Flaw::garbage, 1},
                                           {Flaw::oversized, 1},
                                           {Flaw::unsigned_letter, 1},
                                           {Flaw::replayed, overheard.size() + 1}}));
  EXPECT_EQ(job.hosts[1].delegate.wastebasket.take(job.now).at(Flaw::replayed), overheard.size());
  EXPECT_EQ(job.hosts[0].messages.size(), 1);
  EXPECT_EQ(job.hosts[1].messages.size(), 1);
}

}  // namespace
}  // namespace instep::cluster
