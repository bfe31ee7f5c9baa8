// Joins the hosts' details into the ledger and the facts that one supervisor of all ranks would have.
#pragma once

#include <span>

#include "instep/cluster/testimony.hpp"

namespace instep::cluster {

class Hearing {
 public:
  // There is a testimony for each host, and it must outlive this. What makes no sense in one is left out.
  Hearing(std::span<const Testimony* const> hosts, int ranks_per_host);

  judge::Ledger ledger;
  std::vector<const judge::RankFacts*> facts;  // by rank
  // The groups that some hosts still follow, though another has stopped.
  std::vector<GroupKey> to_unfollow;

 private:
  struct Joint {
    journal::GroupId id = journal::GroupId::none;
    std::vector<std::pair<Span, const GroupAccount*>> accounts;
  };

  void add_group(GroupKey key, const Joint& joint);
  void add_account(judge::Group& group, Span host, const GroupAccount& account);
  void add_expiry(const judge::Group& group, const Joint& joint);
  [[nodiscard]] bool is_party(const judge::Group& group, Span host, Rank rank) const;
  [[nodiscard]] bool makes_sense(const judge::Group& group, Span host, const judge::Entry& entry) const;
};

}  // namespace instep::cluster
