#include "instep/step/notice.hpp"

namespace instep::step {

using journal::digest;
using journal::Op;
using journal::Origin;

Notice notice_of(const journal::Record& record, std::span<const Rank> members, Rank place, bool in_backward) {
  const journal::Call& call = record.call;
  const bool in_forward = record.origin == Origin::ddp_buffers || record.origin == Origin::ddp_buckets;
  const Source otherwise = in_forward ? Source::forward : Source::user;
  Notice notice{.channel = {.group = record.group, .lane = record.lane},
                .source = in_backward ? Source::backward : otherwise};
  Channel& channel = notice.channel;
  const std::uint64_t lane =
      digest(static_cast<std::uint64_t>(record.group), static_cast<std::uint64_t>(record.lane));
  if (call.point_to_point()) {
    const bool send = call.op == Op::send;
    const Rank peer =
        call.root >= 0 && call.root < std::ssize(members) ? members[call.root] : journal::kAnyRank;
    channel.kind = Channel::Kind::message;
    channel.sender = send ? members[place] : peer;
    channel.receiver = send ? peer : members[place];
    channel.tag = call.parts;
    // Without the sender, which a recv from any rank does not know.
    notice.fingerprint = digest(digest(lane, channel.receiver), channel.tag);
    notice.weight = send ? 1 : -std::uint64_t{1};
    return notice;
  }
  channel.kind = record.origin == Origin::ddp_buckets ? Channel::Kind::gated : Channel::Kind::collective;
  notice.fingerprint = digest(lane, journal::fingerprint(call));
  notice.weight = place == 0 ? 1 - members.size() : 1;
  notice.balance = call.op == Op::all_to_all ? call.parts : 0;
  return notice;
}

}  // namespace instep::step
