#include "instep/step/logs.hpp"

#include <cstring>

namespace instep::step {
namespace {

// The description follows it.
struct Head {
  Channel channel;
  Source source;
  std::size_t bytes;
};

}  // namespace

void Logs::write(Page& page, const Notice& notice, std::string_view description) {
  const Head head{notice.channel, notice.source, description.size()};
  page.append({reinterpret_cast<const char*>(&head), sizeof(head)}, description);
}

void Logs::clear() {
  channels_.clear();
  bytes_read_.clear();
  has_recv_from_any_rank_ = false;
}

void Logs::read(Rank rank, std::string_view log) {
  for (std::size_t& at = bytes_read_[rank]; at + sizeof(Head) <= log.size();) {
    Head head{};
    std::memcpy(&head, log.data() + at, sizeof(head));
    channels_[head.channel][rank].push_back({head.source, log.substr(at + sizeof(head), head.bytes)});
    has_recv_from_any_rank_ |= head.channel.sender == journal::kAnyRank;
    at += sizeof(head) + head.bytes;
  }
}

std::size_t Logs::count(const Channel& channel, Rank rank) const {
  const auto ranks = channels_.find(channel);
  if (ranks == channels_.end()) {
    return 0;
  }
  const auto entries = ranks->second.find(rank);
  return entries == ranks->second.end() ? 0 : entries->second.size();
}

}  // namespace instep::step
