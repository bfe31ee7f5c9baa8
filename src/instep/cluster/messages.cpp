#include "instep/cluster/messages.hpp"

#include <bit>

#include "instep/cluster/wire.hpp"

namespace instep::cluster::wire {

// The lower layers' types. They are static, and not in an unnamed namespace, so that `Tag` leads to them.

static constexpr auto last_of(Tag /*tag*/, judge::Kind /*any*/) { return judge::Kind::unreachable; }
static constexpr auto last_of(Tag /*tag*/, journal::Lane /*any*/) { return journal::Lane::device; }
static constexpr auto last_of(Tag /*tag*/, Pulse::Stage /*any*/) { return Pulse::Stage::stopping; }
static constexpr auto last_of(Tag /*tag*/, Order::Kind /*any*/) { return Order::Kind::go_on; }

static auto fields_of(Tag /*tag*/, journal::Site& it) { return std::tie(it.file, it.line); }
static auto fields_of(Tag /*tag*/, journal::Frame& it) { return std::tie(it.file, it.function, it.line); }
static auto fields_of(Tag /*tag*/, journal::Call& it) {
  return std::tie(it.op, it.dtype, it.reduce, it.uneven, it.root, it.count, it.parts);
}
static auto fields_of(Tag /*tag*/, judge::ThreadFacts& it) { return std::tie(it.id, it.stack, it.blocked); }
static auto fields_of(Tag /*tag*/, judge::Wait& it) { return std::tie(it.record, it.since); }
static auto fields_of(Tag /*tag*/, judge::Closing& it) { return std::tie(it.record, it.at); }
static auto fields_of(Tag /*tag*/, judge::Ending& it) {
  return std::tie(it.at, it.status, it.signal, it.out_of_memory);
}
static auto fields_of(Tag /*tag*/, judge::Entry& it) {
  return std::tie(it.rank, it.serial, it.record, it.seen, it.number, it.failed, it.source, it.after_failure,
                  it.future_taken);
}
static auto fields_of(Tag /*tag*/, judge::RankFacts& it) {
  return std::tie(it.pid, it.launched, it.interpreter.library_folders, it.files, it.raised, it.raised_at,
                  it.exiting, it.ending, it.held_thread, it.held_since, it.data_wait.worker,
                  it.data_wait.sample, it.sampled_at, it.last_progress, it.last_debugged, it.measured,
                  it.working, it.stopped, it.resident_bytes, it.crashed_thread, it.threads, it.children);
}
static auto fields_of(Tag /*tag*/, judge::RankDetail& it) {
  return std::tie(it.rank, it.pid, it.traceback, it.threads, it.children);
}

// Without its group, whose id means nothing on another host.
template <typename Record>
static auto plain_fields(Record& it) {
  return std::tie(it.kind, it.lane, it.origin, it.call, it.site, it.subject, it.thread, it.backward_passes,
                  it.timeout_ms);
}

static void put_own(Writer& out, const journal::Record& record) {
  std::apply([&](const auto&... field) { (out.put(field), ...); }, plain_fields(record));
  for (const bool flag : {record.blocking, record.unwinding, record.at_exit, record.in_step}) {
    out.put(flag);
  }
}

static void take_own(Reader& in, journal::Record& record) {
  std::apply([&](auto&... field) { (in.take(field), ...); }, plain_fields(record));
  record.blocking = in.next<bool>();
  record.unwinding = in.next<bool>();
  record.at_exit = in.next<bool>();
  record.in_step = in.next<bool>();
}

static constexpr auto last_of(Tag /*tag*/, judge::Sighting::Kind /*any*/) {
  return judge::Sighting::Kind::repeated_order;
}
static void put_own(Writer& out, const journal::Mark& mark) { out.put(std::bit_cast<std::uint64_t>(mark)); }
static void take_own(Reader& in, journal::Mark& mark) {
  mark = std::bit_cast<journal::Mark>(in.next<std::uint64_t>());
}

// Like ranks that follow each other. Each host adds the hosts' names itself.
struct Run {
  Rank first = 0;
  Rank count = 0;
  std::string doing;
  std::string file;
  int line = 0;
  auto fields() { return std::tie(first, count, doing, file, line); }
};

static void put_own(Writer& out, const judge::Verdict& verdict) {
  std::vector<Run> runs;
  for (const judge::RankLine& it : verdict.ranks) {
    if (runs.empty() || runs.back().first + runs.back().count != it.rank ||
        std::tie(runs.back().doing, runs.back().file, runs.back().line) !=
            std::tie(it.doing, it.file, it.line)) {
      runs.push_back({it.rank, 0, it.doing, it.file, it.line});
    }
    ++runs.back().count;
  }
  out.put(verdict.kind);
  out.put(strides_of(verdict.culprits));
  out.put(verdict.summary);
  out.put(verdict.hint);
  out.put(runs);
}

static void take_own(Reader& in, judge::Verdict& verdict) {
  in.take(verdict.kind);
  verdict.culprits = ranks_of(in.next<std::vector<Stride>>(), journal::kMaxWorldSize);
  in.take(verdict.summary);
  in.take(verdict.hint);
  for (const Run& run : in.next<std::vector<Run>>()) {
    const std::size_t each = sizeof(judge::RankLine) + run.doing.size() + run.file.size();
    if (!in.require(run.first >= 0 && run.count >= 0 && run.count <= journal::kMaxWorldSize - run.first) ||
        !in.afford(each * run.count)) {
      return;
    }
    for (Rank rank = run.first; rank < run.first + run.count; ++rank) {
      verdict.ranks.push_back({rank, run.doing, run.file, run.line});
    }
  }
}

template <typename Message>
static std::string encoded(const Message& message, Time now) {
  Writer out(now);
  out.put(message);
  return std::move(out).finish();
}

template <typename Message>
static std::optional<Message> decoded(std::string_view bytes, Time now) {
  Reader in(bytes, now);
  auto message = in.next<Message>();
  return in.whole() ? std::optional(std::move(message)) : std::nullopt;
}

}  // namespace instep::cluster::wire

namespace instep::cluster {

std::string encode(const FromHost& message, Time now) { return wire::encoded(message, now); }
std::string encode(const FromCoordinator& message, Time now) { return wire::encoded(message, now); }

std::optional<FromHost> decode_from_host(std::string_view bytes, Time now) {
  return wire::decoded<FromHost>(bytes, now);
}

std::optional<FromCoordinator> decode_from_coordinator(std::string_view bytes, Time now) {
  return wire::decoded<FromCoordinator>(bytes, now);
}

}  // namespace instep::cluster
