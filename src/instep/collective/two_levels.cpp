#include "instep/collective/two_levels.hpp"

#include <cstring>

#include "instep/collective/moves.hpp"

namespace instep::collective {
namespace {

constexpr std::size_t kKiB = 1024;
// A smaller slice is not worth a call on another rank's bridge.
constexpr std::size_t kLeastSliceBytes = 256 * kKiB;
// A ring cuts a slice into a piece for each host, and each piece costs a round trip.
constexpr std::size_t kSliceBytesPerHost = 2048 * kKiB;
// How many chunks are reduced on the host before the first must be back.
constexpr std::size_t kChunksInFlight = 3;
// A greeting's data follows the call's fingerprint.
constexpr std::size_t kGreetingHeader = os::kCacheLine;

// Every call pays for all hosts' greetings, so each gets less room where there are many.
std::size_t room_in_greeting(int hosts) {
  return std::clamp<std::size_t>(16 * kKiB / hosts / os::kCacheLine * os::kCacheLine, os::kCacheLine,
                                 4 * kKiB);
}

}  // namespace

// One call on the bridge. The bridge's thread shares it, since that may still be notifying.
struct TwoLevels::Crossing : std::enable_shared_from_this<Crossing> {
  // Acquire and release: the data and `error` are written before it is cleared.
  std::atomic<bool> under_way = false;
  std::string error;
  std::vector<std::byte> gathered;  // empty where the bridge reduces
};

// A collective among the host's ranks, with what this rank does on the bridge before it.
class TwoLevels::Step final : public Algorithm {
 public:
  Step(std::unique_ptr<Algorithm> local, std::function<void()> departure)
      : local_(std::move(local)), departure_(std::move(departure)) {}

  void follow(std::function<Readiness()> arrival) { arrival_ = std::move(arrival); }

  Readiness prepare() override {
    if (departure_) {
      std::exchange(departure_, nullptr)();
    }
    return arrival_ ? arrival_() : Readiness{};
  }
  [[nodiscard]] std::size_t rounds() const override { return local_->rounds(); }
  void stage(const Round& round) override { local_->stage(round); }
  void consume(const Round& round) override { local_->consume(round); }

 private:
  std::unique_ptr<Algorithm> local_;
  std::function<void()> departure_;
  std::function<Readiness()> arrival_;
};

TwoLevels::TwoLevels(const Transport& transport, const journal::Call& call, Output data, journal::DType dtype,
                     journal::ReduceOp op)
    : bridge_(*transport.bridge()),
      place_(transport.place()),
      wake_(transport.waker()),
      fingerprint_(fingerprint(call)),
      data_(data),
      dtype_(dtype),
      op_(op),
      reducer_(dtype, op) {
  if (data.size() <= room_in_greeting(bridge_.hosts)) {
    plan_greeting(data);
  } else {
    plan_greeting({});
    plan_chunks();
  }
}

TwoLevels::~TwoLevels() = default;

template <typename Local, typename... Arguments>
TwoLevels::Step& TwoLevels::add_step(Arguments&&... arguments) {
  steps_.push_back(
      std::make_unique<Step>(std::make_unique<Local>(place_, std::forward<Arguments>(arguments)...),
                             std::exchange(departure_, nullptr)));
  step_list_.push_back(steps_.back().get());
  return *steps_.back();
}

void TwoLevels::plan_greeting(Output small) {
  std::vector<Input> inputs(place_.ranks);
  inputs[0] = small;
  if (place_.rank != 0) {
    std::vector<Output> outputs(place_.ranks);
    outputs[0] = small;
    add_step<ReduceScatter>(std::move(inputs), Output{}, reducer_);
    add_step<Share>(Input{}, std::move(outputs));
    return;
  }
  greeting_.resize(kGreetingHeader + room_in_greeting(bridge_.hosts));
  std::memcpy(greeting_.data(), &fingerprint_, sizeof(fingerprint_));
  add_step<ReduceScatter>(std::move(inputs), Output(greeting_).subspan(kGreetingHeader, small.size()),
                          reducer_);
  Crossing& crossing = *crossings_.emplace_back(std::make_shared<Crossing>());
  departure_ = [this, &crossing] { greet(crossing); };
  add_step<Share>(small, std::vector<Output>{}).follow([this, &crossing, small]() -> Readiness {
    const Readiness arrival = arrival_of(crossing);
    if (!arrival.ready) {
      return arrival;
    }
    if (!greetings_agree(crossing)) {
      return {.ready = false, .failure = {Reason::mismatch, journal::kAnyRank}};
    }
    fold_gathered(crossing, kGreetingHeader, small);
    return {};
  });
}

void TwoLevels::plan_chunks() {
  const std::size_t carriers = std::clamp<std::size_t>(data_.size() / kLeastSliceBytes, 1, place_.ranks);
  const std::size_t chunks = pieces_in(data_.size(), carriers * kSliceBytesPerHost * bridge_.hosts);
  const std::size_t slice_bytes =
      pieces_in(data_.size(), chunks * carriers * os::kCacheLine) * os::kCacheLine;
  const auto slices_of = [&](std::size_t chunk) {
    std::vector<Output> slices(place_.ranks);
    for (std::size_t carrier = 0; carrier < carriers; ++carrier) {
      slices[carrier] = piece_of(data_, chunk * carriers + carrier, slice_bytes);
    }
    return slices;
  };
  const std::size_t first_crossing = crossings_.size();
  for (std::size_t turn = 0; turn + 1 < chunks + kChunksInFlight; ++turn) {
    if (turn < chunks) {
      const std::vector<Output> slices = slices_of(turn);
      const Output own = slices[place_.rank];
      add_step<ReduceScatter>(std::vector<Input>(slices.begin(), slices.end()), own, reducer_);
      Crossing& crossing = *crossings_.emplace_back(std::make_shared<Crossing>());
      if (!own.empty()) {
        departure_ = [this, &crossing, own] { carry(crossing, own); };
      }
    }
    if (turn + 1 >= kChunksInFlight) {
      const std::size_t chunk = turn + 1 - kChunksInFlight;
      const std::vector<Output> slices = slices_of(chunk);
      const Output own = slices[place_.rank];
      add_step<Share>(own, slices).follow([this, &crossing = *crossings_[first_crossing + chunk], own] {
        const Readiness arrival = arrival_of(crossing);
        if (arrival.ready) {
          fold_gathered(crossing, 0, own);
        }
        return arrival;
      });
    }
  }
}

void TwoLevels::greet(Crossing& crossing) {
  crossing.gathered.resize(greeting_.size() * bridge_.hosts);
  bridge_.gather(greeting_, crossing.gathered, begin(crossing));
}

bool TwoLevels::greetings_agree(const Crossing& crossing) const {
  for (std::size_t start = 0; start < crossing.gathered.size(); start += greeting_.size()) {
    if (std::memcmp(&crossing.gathered[start], &fingerprint_, sizeof(fingerprint_)) != 0) {
      return false;
    }
  }
  return true;
}

void TwoLevels::carry(Crossing& crossing, Output slice) {
  if (bridge_.can_reduce(dtype_)) {
    bridge_.reduce(slice, dtype_, op_, begin(crossing));
  } else {
    crossing.gathered.resize(slice.size() * bridge_.hosts);
    bridge_.gather(slice, crossing.gathered, begin(crossing));
  }
}

Bridge::Done TwoLevels::begin(Crossing& crossing) {
  Bridge::Done done = [crossing = crossing.shared_from_this(), wake = wake_](std::string error) {
    crossing->error = std::move(error);
    crossing->under_way.store(false, std::memory_order_release);
    crossing->under_way.notify_all();
    wake();
  };
  // Relaxed: the bridge hands `done` to its thread.
  crossing.under_way.store(true, std::memory_order_relaxed);
  return done;
}

Readiness TwoLevels::arrival_of(const Crossing& crossing) {
  if (crossing.under_way.load(std::memory_order_acquire)) {
    return {.ready = false};
  }
  error_ = crossing.error;
  return error_.empty() ? Readiness{} : Readiness{.ready = false, .failure = {Reason::cut_off, place_.rank}};
}

void TwoLevels::fold_gathered(Crossing& crossing, std::size_t offset, Output result) const {
  const std::vector<std::byte> gathered = std::move(crossing.gathered);
  if (gathered.empty() || result.empty()) {
    return;
  }
  std::vector<const std::byte*> sources(bridge_.hosts);
  for (std::size_t host = 0; host < sources.size(); ++host) {
    sources[host] = &gathered[gathered.size() / sources.size() * host + offset];
  }
  reducer_.kernel(sources, result.data(), nullptr, result.size() / reducer_.element_bytes);
}

std::string TwoLevels::abandon() {
  bridge_.interrupt();
  for (const auto& crossing : crossings_) {
    crossing->under_way.wait(true, std::memory_order_acquire);
  }
  return error_;
}

}  // namespace instep::collective
