// The one way in which every C++ contender's float32 all-reduce is timed and checked.
#pragma once

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace instep::bench {

inline constexpr int kRanks = 2;
// Each sum in place doubles the data. A batch starts at 2^-kMaxCalls, so it meets no infinity or denormal.
inline constexpr int kMaxCalls = 100;
inline constexpr double kBatchSeconds = 0.02;
inline constexpr std::size_t kMinBatches = 5;

struct Options {
  explicit Options(std::span<char*> words) {
    if (words.size() < 5) {
      throw std::invalid_argument("arguments: CPU_OF_RANK_0 CPU_OF_RANK_1 SECONDS_FOR_EACH_SIZE BYTES...");
    }
    cpus = {std::stoi(words[1]), std::stoi(words[2])};
    seconds = std::stod(words[3]);
    for (const char* word : words.subspan(4)) {
      sizes.push_back(std::stoul(word));
    }
  }

  std::vector<int> cpus;
  double seconds = 0;
  std::vector<std::size_t> sizes;
};

inline void pin_to(int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof(set), &set) != 0) {
    throw std::system_error(errno, std::generic_category(), "sched_setaffinity");
  }
}

// Aligned to a cache line, as torch's tensors are.
class Buffer {
 public:
  explicit Buffer(std::size_t count) : memory_(count + kLine / sizeof(float)) {
    void* start = memory_.data();
    std::size_t room = memory_.size() * sizeof(float);
    values = {static_cast<float*>(std::align(kLine, count * sizeof(float), start, room)), count};
  }

  std::span<float> values;

 private:
  static constexpr std::size_t kLine = 64;
  std::vector<float> memory_;
};

inline void fill(std::span<float> values, int doublings) {
  const float unit = std::ldexp(1.0F, doublings - kMaxCalls);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = unit * static_cast<float>(1 + i % 251);
  }
}

// `Group` has `sum(input, output)`, and `slowest(seconds)`, which is also a barrier.
// Returns the median of the batches' seconds for one call.
template <typename Group>
double time_sum(Group& group, std::size_t bytes, bool in_place, double seconds) {
  const Buffer input(bytes / sizeof(float));
  const Buffer other(input.values.size());
  const std::span<float> output = in_place ? input.values : other.values;

  const auto batch = [&](int calls) {
    fill(input.values, 0);
    group.slowest(0);
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) {
      group.sum(input.values, output);
    }
    return group.slowest(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  };

  batch(3);  // touches the pages
  const int calls = std::clamp(static_cast<int>(kBatchSeconds / (batch(3) / 3)), 3, kMaxCalls);
  for (double spent = 0; spent < seconds / 5;) {
    spent += batch(calls);
  }
  std::vector<double> times;
  for (double spent = 0; spent < seconds || times.size() < kMinBatches; spent += times.back()) {
    times.push_back(batch(calls));
  }

  const Buffer expected(output.size());
  fill(expected.values, in_place ? calls : 1);
  if (!std::ranges::equal(output, expected.values)) {
    throw std::runtime_error("the sum of " + std::to_string(bytes) + " bytes is wrong");
  }
  std::ranges::sort(times);
  return times[times.size() / 2] / calls;
}

// Rank 0 prints one line of JSON for each size.
template <typename Group>
void time_all_sizes(Group& group, int rank, const Options& options, bool in_place) {
  pin_to(options.cpus.at(static_cast<std::size_t>(rank)));
  for (const std::size_t bytes : options.sizes) {
    const double seconds = time_sum(group, bytes, in_place, options.seconds);
    if (rank == 0) {
      std::printf("{\"bytes\": %zu, \"in_place\": %s, \"seconds\": %.6e}\n", bytes,
                  in_place ? "true" : "false", seconds);
    }
  }
}

}  // namespace instep::bench
