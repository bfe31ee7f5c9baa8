#include "instep/step/far_shelves.hpp"

#include "instep/step/packing.hpp"

namespace instep::step {
namespace {

// Each part that has changed follows it, after its number.
struct RecordHead {
  Point point;
  std::uint64_t step_count;
  std::uint32_t parts;
  std::uint32_t at_vote;
};

}  // namespace

RecordPacker::Packed RecordPacker::pack(Point point, std::uint64_t step_count, bool at_vote,
                                        std::span<const std::string_view> parts) {
  Packed packed{.follows_commit = last_.at_vote && step_count > last_.step_count,
                .changed = parts.size() != last_.parts.size()};
  step::pack(packed.bytes,
             RecordHead{point, step_count, static_cast<std::uint32_t>(parts.size()), at_vote ? 1U : 0U});
  last_.step_count = step_count;
  last_.at_vote = at_vote;
  last_.parts.resize(parts.size());
  for (std::uint32_t part = 0; part < parts.size(); ++part) {
    if (last_.parts[part] != parts[part]) {
      last_.parts[part] = parts[part];
      packed.changed |= part >= kFirstSteadyPart;
      step::pack(packed.bytes, part);
      pack_string(packed.bytes, parts[part]);
    }
  }
  return packed;
}

void FarShelves::put(int host, std::string_view packed) {
  Unpacker unpacker(packed);
  const auto head = unpacker.take<RecordHead>();
  std::vector<std::string>& parts = last_.at(host);
  parts.resize(head.parts);
  while (!unpacker.empty()) {
    std::string& part = parts.at(unpacker.take<std::uint32_t>());
    part = unpacker.take_string();
  }
  const bool at_vote = head.at_vote != 0;
  shelf_.put_in(host * kPlaces + (at_vote ? kPoints : 0) + head.point % kPoints, head.point, head.step_count,
                at_vote, std::vector<std::string_view>(parts.begin(), parts.end()));
}

}  // namespace instep::step
