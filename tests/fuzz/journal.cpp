// What a rank gives its supervisor: any bytes as a request, as a table of lines, and as the records and file
// names of a journal that a crashing rank has overwritten.

#include "instep/journal/journal.hpp"

#include <cstring>

#include "instep/cluster/witness.hpp"
#include "instep/judge/judge.hpp"
#include "seeds.hpp"

namespace {

using namespace instep;
using namespace std::chrono_literals;
using journal::GroupId;
using journal::Record;

constexpr int kRanks = 3;

// A record's spare field says whose it is, and how much time passes before it.
void judge_journal(std::string_view bytes) {
  static const os::Descriptor memory = journal::Reader::create();
  static const os::Mapping mapping(memory);
  auto& layout = mapping.at<journal::Layout>(0);
  layout.written = std::min(bytes.size() / sizeof(Record), layout.records.size());
  std::memcpy(static_cast<void*>(layout.records.data()), bytes.data(), layout.written * sizeof(Record));
  const std::string_view names = bytes.substr(bytes.size() - bytes.size() % sizeof(Record));
  std::ranges::copy(names, layout.files.begin());
  layout.file_bytes = names.size();

  judge::Ledger ledger(kRanks, GroupId{1}, 1min);
  ledger.add_group(GroupId{2}, "1", {2, 0}, 1min, 1);
  std::array<judge::RankFacts, kRanks> facts;
  std::vector<const judge::RankFacts*> known;
  for (int rank = 0; rank < kRanks; ++rank) {
    ledger.join(rank);
    known.push_back(&facts[rank]);
  }
  os::Time now{1h};
  journal::Reader(memory).drain(facts[0].files, [&](journal::Serial serial, const Record& record) {
    now += record.unused / kRanks % 8 * 1s;
    ledger.apply(static_cast<int>(record.unused % kRanks), serial, record, now);
  });
  cluster::answer({.testify = true}, ledger, {0, kRanks}, known, now);
  for (int look = 0; look < 3; ++look, now += 1h) {
    if (const judge::Opinion opinion = judge::examine(ledger, known, {}, now); opinion.verdict) {
      check_printing(*opinion.verdict);
    }
    facts[2].ending = look == 1 ? std::optional(judge::Ending{now, 0}) : std::nullopt;
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  std::vector<std::string> seeds{journal::encode(journal::NewGroup{"1", {0, 1}}),
                                 journal::encode(journal::Held{{1}, {2}, {"a", "b"}})};
  for (int kind = 0; kind <= static_cast<int>(Record::Kind::exiting); ++kind) {
    for (const journal::Op op : {journal::Op::all_reduce, journal::Op::send, journal::Op::recv}) {
      const std::array<Record, 3> records{
          {{.blocking = true, .group = GroupId{1}, .call = {.op = op, .root = 1}, .site = {1, 1}},
           {.kind = static_cast<Record::Kind>(kind), .group = GroupId{1}},
           {.blocking = true, .group = GroupId{1}, .call = {.op = journal::Op::recv}, .unused = 1}}};
      seeds.push_back(std::string(reinterpret_cast<const char*>(&records), sizeof(records)) + "train.py");
    }
  }
  write_seeds(seeds);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const std::string_view bytes(data, size);
  if (const auto request = journal::decode_request(bytes); request && journal::encode(*request) != bytes) {
    std::abort();
  }
  journal::line_in_table(bytes, 1, static_cast<std::int64_t>(size));
  judge_journal(bytes);
  return 0;
}
