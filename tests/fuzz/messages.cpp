// Supervisors' messages: any bytes as a letter, as the body of one that is rightly signed, and as a host's
// report in a hearing.

#include "cluster/modelled_faults.hpp"
#include "seeds.hpp"

namespace {

using namespace instep;
using namespace instep::cluster;

constexpr Shape kShape{2, 2};
constexpr Time kNow{1h};

Report report_of(int place, ModelledFault fault) {
  ModelledRanks ranks(kShape, fault);
  ranks.fault_at = kNow - 1min;
  ModelledHost host({.sign = signer(1)}, 1, kNow);
  host.place = place;
  Report report = ranks(host, {1, {{kLaunch}, {.world = 1, .testify = true}}}, kNow);
  for (RankAccount& rank : report.worlds[1].testimony->ranks) {
    rank.facts->threads.resize(std::min<std::size_t>(rank.facts->threads.size(), 1));
    std::ranges::for_each(rank.facts->threads, [](judge::ThreadFacts& it) { it.stack.resize(2); });
  }
  return report;
}

void hear(const Report& report) {
  static const Report honest = report_of(0, ModelledFault::killed);
  Inquiry inquiry(1, kShape, {});
  for (int round = 0; round < 3; ++round) {
    inquiry.begin_round(kNow + round * 1s);
    inquiry.add(0, honest);
    if (!inquiry.add(1, report)) {
      return;
    }
    if (const Findings findings = inquiry.end_round(false); findings.ruling) {
      check_printing(findings.ruling->verdict);
    }
  }
}

void send_signed(std::string_view body) {
  ModelledJob job(2, 2, 2);
  job.add(2);
  job.run_for(160ms);
  job.deliver(kCoordinator, seal({2, kCoordinator, 77, 1000}, body, job.settings.sign));
  job.run_for(50ms);
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const Ruling ruling{
      1, 1, {.culprits = {1}, .summary = "summary", .ranks = {{1, "doing", "file", 1}}}, {{1}}};
  const judge::Lap lap{2, 3, 5s, 1s, 1s, 1ms, {"train.py", 20}, {"data.py", 7}};
  std::vector<std::string> seeds{encode(FromHost(Apply{"name", 1, {{"torch", "2"}}}), kNow),
                                 encode(FromHost(Pulse{1}), kNow),
                                 encode(FromHost(judge::Sighting{.names = {"a"}, .marks = {{1, 2}}}), kNow),
                                 encode(FromHost(Laps{1, {lap}}), kNow),
                                 encode(FromHost(ruling), kNow),
                                 encode(FromCoordinator(ruling), kNow),
                                 encode(Plan{1, 0, {"a", "b"}}, kNow),
                                 encode(Probe{1, {{1, {{1, 2, 3}}}}}, kNow),
                                 seal({1, 0, 0, 1}, encode(Knock{}, kNow), signer(1))};
  for (const auto fault : {ModelledFault::mismatch, ModelledFault::killed, ModelledFault::cycle}) {
    Report report = report_of(1, fault);
    seeds.push_back(encode(report, kNow));
    GroupAccount& group = report.worlds[1].testimony->groups[0];
    const judge::Entry recv{2, {}, {.blocking = true, .call = {.op = journal::Op::recv}}, kNow - 1min};
    group.open.push_back(recv);
    group.lost = group.unfinished = group.broken = {recv};
    group.closed = {{3, {}}};
    group.expired = {recv, {0}};
    report.worlds[1].testimony->ranks[0].facts->raised = {journal::Raised::Cause::echo};
    seeds.push_back(encode(report, kNow));
  }
  write_seeds(seeds);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const std::string_view bytes(data, size);
  if (!open(bytes, signer(2)).flaw) {
    std::abort();  // no seed has this token
  }
  if (const auto message = decode_from_coordinator(bytes, kNow)) {
    const std::string again = encode(*message, kNow);
    if (encode(decode_from_coordinator(again, kNow).value(), kNow) != again) {
      std::abort();
    }
    if (const auto* ruling = std::get_if<Ruling>(&*message)) {
      check_printing(ruling->verdict);
    }
  }
  if (const auto message = decode_from_host(bytes, kNow)) {
    const auto* report = std::get_if<Report>(&*message);
    report != nullptr ? hear(*report) : send_signed(bytes);
  }
  return 0;
}
