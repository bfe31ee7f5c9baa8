// Signs and numbers letters, so that only the job's own hosts are heard, and each letter only once.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "instep/cluster/link_frames.hpp"
#include "instep/os/clock.hpp"

namespace instep::cluster {

// Gives the HMAC of the bytes under the job's token.
using Sign = std::function<std::string(std::string_view)>;

struct Envelope {
  HostId sender = 0;
  HostId receiver = 0;
  std::uint64_t session = 0;  // the coordinator's, which is random
  std::uint64_t number = 0;   // rises with each letter from this sender
};

enum class Flaw : std::uint8_t { garbage, oversized, unsigned_letter, replayed };

struct Opened {
  Envelope envelope;  // not to be trusted if there is a flaw
  std::string_view body;
  std::optional<Flaw> flaw;
};

std::string seal(const Envelope& envelope, std::string_view body, const Sign& sign);
Opened open(std::string_view letter, const Sign& sign);

// What fits in an envelope.
inline constexpr std::size_t kMaxBodyBytes = kMaxLetterBytes - 512;

// Something for the link to do.
struct Dispatch {
  LinkFrame::Kind kind = LinkFrame::Kind::letter;
  std::uint64_t number = 0;
  std::string letter;
};

// Counts the letters that were dropped, so that a flood of them makes few events.
class Wastebasket {
 public:
  void add(Flaw flaw) { ++counts_[flaw]; }
  // Empty if it was emptied less than a second ago.
  std::map<Flaw, std::uint64_t> take(os::Time now);

 private:
  std::map<Flaw, std::uint64_t> counts_;
  os::Time next_{};
};

std::string_view name_of(Flaw flaw);

}  // namespace instep::cluster
