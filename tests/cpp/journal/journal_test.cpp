// The ring between a rank and its supervisor, their messages, and the reading of Python's line tables.

#include "instep/journal/journal.hpp"

#include <gtest/gtest.h>
#include <sys/eventfd.h>

#include <future>
#include <random>
#include <thread>

#include "instep/journal/protocol.hpp"

namespace instep::journal {
namespace {

using namespace std::chrono_literals;

class Ring : public testing::Test {
 protected:
  std::vector<Record> drain() {
    std::vector<Record> records;
    reader.drain(files, [&](Serial serial, const Record& record) {
      EXPECT_EQ(serial, Serial{read++});
      records.push_back(record);
    });
    return records;
  }

  bool doorbell_rang() const {
    eventfd_t rings = 0;
    return eventfd_read(doorbell, &rings) == 0;
  }

  template <typename Condition>
  static bool eventually(Condition condition) {
    for (const os::Time deadline = os::after(30s); !condition(); std::this_thread::sleep_for(1ms)) {
      if (os::Clock::now() > deadline) {
        return false;
      }
    }
    return true;
  }

  std::future<Serial> append_in_background(Record record) {
    return std::async(std::launch::async, [this, record] { return writer.append(record); });
  }

  os::Descriptor memory = Reader::create();
  int doorbell = eventfd(0, EFD_NONBLOCK);
  Reader reader{memory};
  Writer writer{memory, os::Descriptor(doorbell)};
  std::vector<std::string> files;
  std::uint64_t read = 0;
};

TEST_F(Ring, ASlowReaderGetsEveryRecordOfEveryThreadInOrder) {
  constexpr int kThreads = 4;
  constexpr std::uint64_t kEach = 3 * Layout::kRecords;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([this, thread] {
      for (std::uint64_t count = 0; count < kEach; ++count) {
        const Site site{writer.file_id(std::to_string(count / 1000))};
        writer.append({.call = {.count = count, .parts = ~count}, .site = site, .thread = thread});
      }
    });
  }
  std::array<std::uint64_t, kThreads> next{};
  int wrong = 0;
  EXPECT_TRUE(eventually([&] {
    std::this_thread::sleep_for(10ms);
    for (const Record& record : drain()) {
      const std::uint64_t count = next.at(record.thread)++;
      const bool right = record.call.count == count && record.call.parts == ~count &&
                         files.at(record.site.file - 1) == std::to_string(count / 1000);
      wrong += right ? 0 : 1;
    }
    return read == kThreads * kEach;
  }));
  EXPECT_EQ(wrong, 0);
}

TEST_F(Ring, AFullJournalMakesItsWriterWaitAndRing) {
  for (std::uint64_t count = 0; count < Layout::kRecords; ++count) {
    writer.append({.call = {.count = count}});
    EXPECT_EQ(doorbell_rang(), count == Layout::kRecords / 2);
  }
  std::future<Serial> last = append_in_background({.call = {.count = Layout::kRecords}});
  EXPECT_TRUE(eventually([&] { return doorbell_rang(); }));
  EXPECT_EQ(last.wait_for(50ms), std::future_status::timeout);
  EXPECT_EQ(drain().at(0).call.count, 0U);
  EXPECT_EQ(last.get(), Serial{Layout::kRecords});
  EXPECT_EQ(drain().at(0).call.count, Layout::kRecords);
}

TEST_F(Ring, AHeldCallWaitsInSightWhileOtherRecordsPass) {
  reader.hold_calls(true);
  std::future<Serial> call = append_in_background({.thread = 42});
  EXPECT_TRUE(eventually([&] { return reader.held_thread() == 42; }));
  EXPECT_EQ(writer.append({.kind = Record::Kind::wait_ended}), Serial{0});
  EXPECT_EQ(call.wait_for(50ms), std::future_status::timeout);
  reader.hold_calls(false);
  EXPECT_EQ(call.get(), Serial{1});
  EXPECT_EQ(reader.held_thread(), 0);
}

TEST_F(Ring, AFullFileTableRefusesNewNamesAndKeepsTheOld) {
  const auto name = [](std::uint32_t id) { return std::string(1000, 'x') + std::to_string(100 + id); };
  const auto fitting = static_cast<std::uint32_t>(sizeof(Layout::files) / (name(1).size() + 1));
  for (std::uint32_t id = 1; id <= fitting; ++id) {
    ASSERT_EQ(writer.file_id(name(id)), id);
  }
  const std::size_t room = sizeof(Layout::files) % (name(1).size() + 1);
  EXPECT_EQ(writer.file_id(std::string("a\0b", 3)), 0U);
  EXPECT_EQ(writer.file_id(std::string(room, 'y')), 0U);
  EXPECT_EQ(writer.file_id(std::string(room - 1, 'y')), fitting + 1);
  EXPECT_EQ(writer.file_id(""), 0U);
  EXPECT_EQ(writer.file_id(name(2)), 2U);
  writer.append({});
  drain();
  ASSERT_EQ(files.size(), fitting + 1);
  EXPECT_EQ(files[fitting - 1], name(fitting));
  EXPECT_EQ(files[fitting], std::string(room - 1, 'y'));
}

TEST_F(Ring, CountersThatARankOverwroteDoNotLeadTheReaderAstray) {
  const os::Mapping mapping(memory);
  auto& layout = mapping.at<Layout>(0);
  layout.written = Layout::kRecords + 1;
  EXPECT_TRUE(drain().empty());
  layout.written = 1;
  layout.files.fill('x');
  layout.file_bytes = ~0U;
  EXPECT_EQ(drain().size(), 1U);
  EXPECT_EQ(files, std::vector{std::string(layout.files.size(), 'x')});
}

TEST_F(Ring, AVerdictWakesTheRank) {
  auto woken = std::async(std::launch::async, [&] { return writer.await_verdict(GroupId::none); });
  EXPECT_EQ(woken.wait_for(20ms), std::future_status::timeout);
  reader.announce_verdict(GroupId{3});
  EXPECT_EQ(woken.get(), GroupId{3});
}

std::vector<Request> one_of_each() {
  return {Hello{7, {.layout = {.first_thread = 64}, .library_folders = {"/lib/", ""}}},
          Join{"localhost:29500", 2, 4, -1},
          AskReuse{GroupId{5}},
          NewGroup{"name", {3, 1, 2}, 60000},
          AskRoute{GroupId{9}},
          Raised{Raised::Cause::echo, "Error", std::string("a\0b", 3), "trace", "hint", "train.py", 21},
          Returned{},
          Held{{4, 5}, {6}, {"a", "b", "c"}},
          AskBoard{GroupId{3}},
          Note{"skip", "text", "{}", {2, 30}},
          JoinCircle{true},
          OpenJob{"1", "advice"},
          Deposit{"1", "step.pt", kFirstReach + 3},
          Offer{Offer::Stage::given, kFirstReach + 4},
          Paused{},
          Glimpse{1, 2, {"weight"}, {{0.5F, 3}}, GroupId{4}, {5, 6}},
          RepeatedOrder{{7, 8}}};
}

TEST(Protocol, EveryRequestSurvivesTheRoundTrip) {
  std::vector<Request> requests = one_of_each();
  ASSERT_EQ(requests.size(), std::variant_size_v<Request>);
  for (std::size_t index = 0; index < requests.size(); ++index) {
    ASSERT_EQ(requests[index].index(), index);
    Request decoded = decode_request(encode(requests[index])).value();
    const auto check = [&]<typename Message>(Message& sent) {
      if constexpr (!std::is_same_v<Message, Hello> && !requires { sent.site; }) {
        EXPECT_TRUE(std::get<Message>(decoded).fields() == sent.fields()) << index;
      }
    };
    std::visit(check, requests[index]);
  }
  const Note note = std::get<Note>(decode_request(encode(requests[9])).value());
  EXPECT_EQ(note.event + note.text + note.details, "skiptext{}");
  EXPECT_EQ(std::pair(note.site.file, note.site.line), std::pair(2U, 30U));
  const Glimpse glimpse = std::get<Glimpse>(decode_request(encode(requests[15])).value());
  EXPECT_EQ(std::tuple(glimpse.updates, glimpse.names.at(0), glimpse.marks.at(0).norm, glimpse.site.line),
            std::tuple(2U, "weight", 3.0F, 6U));
  EXPECT_EQ(std::get<RepeatedOrder>(decode_request(encode(requests[16])).value()).site.line, 8U);
  const Hello hello = std::get<Hello>(decode_request(encode(requests[0])).value());
  EXPECT_EQ(hello.version, 7U);
  EXPECT_EQ(hello.interpreter.layout.first_thread, 64U);
  EXPECT_EQ(hello.interpreter.library_folders, (std::vector<std::string>{"/lib/", ""}));
}

TEST(Protocol, ARequestThatIsCutShortOrRunsOnIsRefused) {
  for (const Request& request : one_of_each()) {
    const std::string bytes = encode(request);
    for (std::size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_FALSE(decode_request(bytes.substr(0, size))) << request.index() << " cut to " << size;
    }
    EXPECT_FALSE(decode_request(bytes + '\0')) << request.index();
  }
}

TEST(Protocol, GarbageIsRefusedOrReadAsExactlyWhatItSays) {
  const std::vector<Request> requests = one_of_each();
  int refused = 0;
  constexpr int kSeeds = 5000;
  for (int seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    std::string bytes = encode(requests[random() % requests.size()]);
    for (auto changes = 1 + random() % bytes.size(); changes > 0; changes /= 2) {
      const std::size_t at = random() % bytes.size();
      bytes[at] = static_cast<char>(random());
    }
    const std::optional<Request> request = decode_request(bytes);
    refused += request ? 0 : 1;
    // The padding of a layout need not survive a copy.
    ASSERT_TRUE(!request || request->index() == 0 || encode(*request) == bytes) << "seed " << seed;
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kSeeds);
}

TEST(Protocol, AReplyIsExactlyOneNumber) {
  const std::string bytes = encode_reply(~std::uint64_t{1});
  EXPECT_EQ(decode_reply(bytes), ~std::uint64_t{1});
  EXPECT_FALSE(decode_reply(bytes.substr(1)));
  EXPECT_FALSE(decode_reply(bytes + '\0'));
}

TEST(Balance, SplitsAddUpToZeroOnlyIfEachPeerExpectsWhatItIsSent) {
  using Sizes = std::vector<std::uint64_t>;
  const std::uint64_t first = balance(0, Sizes{1, 2}, Sizes{1, 3});
  EXPECT_EQ(first + balance(1, Sizes{3, 4}, Sizes{2, 4}), 0U);
  // The totals agree, but the two messages have changed places.
  EXPECT_NE(first + balance(1, Sizes{2, 4}, Sizes{3, 4}), 0U);
}

// From CPython 3.11: `co_linetable` and `co_lines()` of a function whose loop has a body 101 lines down.
TEST(LineTable, EachInstructionHasTheLineThatPythonGivesIt) {
  using namespace std::string_view_literals;
  constexpr auto kTable =
      "\x80\x00\xd8\x08\x09\x80\x41\xe0\x0d\x0e\xf0\x00\x65\x01\x05\x0f\xf0\x00\x65\x01\x05\x0f"
      "\x88\x01\xf0\x4a\x03\x00\x09\x0a\x88\x51\x89\x06\x88\x01\x88\x01\xd8\x0b\x0c\x80\x48"sv;
  const std::vector expected{1, 2, 2, 4, 4, 4, 4, 105, 105, 105, 105, 105, 105, 106, 106};
  std::vector<int> lines;
  for (std::int64_t instruction = 0; instruction < std::ssize(expected); ++instruction) {
    lines.push_back(line_in_table(kTable, 1, instruction));
  }
  EXPECT_EQ(lines, expected);
}

TEST(LineTable, ALineMayComeBeforeTheLast) { EXPECT_EQ(line_in_table("\xd8\x01\x02\xe8\x05", 7, 1), 6); }

TEST(LineTable, ATableThatIsCutShortGivesItsLastLine) {
  EXPECT_EQ(line_in_table("", 7, 3), 7);
  EXPECT_EQ(line_in_table("\xd8\x01\x02\xf0", 7, 3), 8);
  EXPECT_EQ(line_in_table("\xd8\x01\x02", 7, -1), 7);
}

}  // namespace
}  // namespace instep::journal
