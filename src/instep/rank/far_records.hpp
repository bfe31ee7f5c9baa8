// One Job's records between hosts: it sends this rank's, and has the shelves for those of its counterparts.
#pragma once

#include "instep/rank/team.hpp"

namespace instep::rank {

class FarRecords {
 public:
  // All ranks make one together, and send nothing before their next collective.
  explicit FarRecords(std::shared_ptr<Team> team)
      : team_(std::move(team)),
        shelves_(std::make_shared<step::FarShelves>(team_->size() / team_->ranks_per_host())),
        number_(team_->courier()->add_shelves(shelves_)) {}

  [[nodiscard]] int descriptor() const { return shelves_->descriptor(); }

  // A record travels with the next vote or meeting. The one after a commit cannot wait for that if it says
  // more than the vote's did, since the host may be lost first.
  void send(step::Point point, std::uint64_t step_count, bool at_vote,
            std::span<const std::string_view> parts, bool own_part_changed) {
    const auto packed = packer_.pack(point, step_count, at_vote, parts);
    team_->courier()->send_record(number_, packed.bytes,
                                  packed.follows_commit && (packed.changed || own_part_changed));
  }

 private:
  std::shared_ptr<Team> team_;
  std::shared_ptr<step::FarShelves> shelves_;
  std::uint32_t number_;
  step::RecordPacker packer_;
};

}  // namespace instep::rank
