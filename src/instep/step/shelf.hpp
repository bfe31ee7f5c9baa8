// Memory in which a rank keeps what is its own, for a donor to read after the rank has died.
//
// It has a record for each of the last two resume points, and one for the last vote. A record is a list of
// byte strings, and is either whole or absent.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "instep/os/descriptor.hpp"

namespace instep::step {

// Counts a Job's resume points from 1. A step has the number of the point before it.
using Point = std::uint64_t;

struct OwnRecord {
  Point point = 0;
  std::uint64_t step_count = 0;  // at that point
  bool at_vote = false;
  std::vector<std::string> parts;
};

class Shelf {
 public:
  static constexpr std::size_t kPlaces = 3;

  explicit Shelf(std::size_t places = kPlaces);
  Shelf(const Shelf&) = delete;
  Shelf& operator=(const Shelf&) = delete;
  ~Shelf();

  [[nodiscard]] int descriptor() const { return memory_.get(); }
  // Which record a new one replaces.
  static std::size_t place_for(Point point, bool at_vote);
  // Bit N of `repeated` says that part N is the same as in the record that this one replaces.
  void put(Point point, std::uint64_t step_count, bool at_vote, std::span<const std::string_view> parts,
           std::uint64_t repeated = 0) {
    put_in(place_for(point, at_vote), point, step_count, at_vote, parts, repeated);
  }
  void put_in(std::size_t index, Point point, std::uint64_t step_count, bool at_vote,
              std::span<const std::string_view> parts, std::uint64_t repeated = 0);

  // The whole records on any rank's shelf, which it may be writing to.
  static std::vector<OwnRecord> read(int descriptor) { return read_places(descriptor, 0, kPlaces); }
  static std::vector<OwnRecord> read_places(int descriptor, std::size_t first, std::size_t count);

 private:
  void grow(std::size_t bytes);

  os::Descriptor memory_;
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

// Where a job goes on, given a donor's parameters.
struct Recovery {
  Point point = 0;
  // For each rank, an index into its records. It is one from a vote if the rank has not reached the point.
  std::vector<std::size_t> records;
};

// The latest point with `step_count` committed steps that every rank has a record for, and one has reached.
std::optional<Recovery> plan_recovery(std::span<const std::vector<OwnRecord>> ranks,
                                      std::uint64_t step_count);

}  // namespace instep::step
