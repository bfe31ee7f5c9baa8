// Keeps the records of other hosts' ranks, so that they outlive those hosts. It does no I/O.
#pragma once

#include "instep/step/shelf.hpp"

namespace instep::step {

// Packs one rank's records, each without the parts that the one before had too.
class RecordPacker {
 public:
  // The parts before this one differ between a vote and its resume point even where nothing has happened.
  static constexpr std::size_t kFirstSteadyPart = 2;

  struct Packed {
    std::string bytes;
    bool follows_commit = false;  // it is the first since a vote whose step was committed
    bool changed = false;         // in a steady part
  };

  Packed pack(Point point, std::uint64_t step_count, bool at_vote, std::span<const std::string_view> parts);

 private:
  OwnRecord last_;
};

// One shelf for one rank of each other host. One thread at a time puts records on it.
class FarShelves {
 public:
  explicit FarShelves(int hosts) : shelf_(hosts * kPlaces), last_(hosts) {}

  [[nodiscard]] int descriptor() const { return shelf_.descriptor(); }
  // Takes each of a packer's records, in order.
  void put(int host, std::string_view packed);

  static std::vector<OwnRecord> read(int descriptor, int host) {
    return Shelf::read_places(descriptor, host * kPlaces, kPlaces);
  }

 private:
  // A host may have heard one meeting more than this one, and have gone on to the next.
  static constexpr std::size_t kPoints = 3;
  static constexpr std::size_t kPlaces = 2 * kPoints;

  Shelf shelf_;
  std::vector<std::vector<std::string>> last_;  // each host's parts
};

}  // namespace instep::step
