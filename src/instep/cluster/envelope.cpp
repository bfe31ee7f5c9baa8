#include "instep/cluster/envelope.hpp"

#include <array>
#include <utility>

namespace instep::cluster {
namespace {

// A letter is this, the envelope's four numbers of eight bytes each, the body and the signature.
constexpr std::string_view kMagic = "instep\x01";
constexpr std::size_t kHeaderBytes = kMagic.size() + 4 * sizeof(std::uint64_t);
constexpr std::size_t kSignatureBytes = 32;

std::string signature_of(std::string_view bytes, const Sign& sign) {
  std::string signature = sign(bytes);
  signature.resize(kSignatureBytes);
  return signature;
}

// Its time does not show where they differ.
bool same_signature(std::string_view given, std::string_view right) {
  volatile unsigned difference = 0;
  for (std::size_t index = 0; index < kSignatureBytes; ++index) {
    difference = difference | static_cast<unsigned char>(given[index] ^ right[index]);
  }
  return difference == 0;
}

}  // namespace

std::string seal(const Envelope& envelope, std::string_view body, const Sign& sign) {
  std::string letter(kMagic);
  letter.reserve(kHeaderBytes + body.size() + kSignatureBytes);
  for (const std::uint64_t number : {envelope.sender, envelope.receiver, envelope.session, envelope.number}) {
    for (unsigned shift = 0; shift < 64; shift += 8) {
      letter += static_cast<char>(number >> shift);
    }
  }
  letter += body;
  letter += signature_of(letter, sign);
  return letter;
}

Opened open(std::string_view letter, const Sign& sign) {
  if (letter.size() > kMaxLetterBytes) {
    return {.flaw = Flaw::oversized};
  }
  if (letter.size() < kHeaderBytes + kSignatureBytes || !letter.starts_with(kMagic)) {
    return {.flaw = Flaw::garbage};
  }
  const std::string_view content = letter.substr(0, letter.size() - kSignatureBytes);
  Opened opened{.body = content.substr(kHeaderBytes)};
  Envelope& envelope = opened.envelope;
  std::size_t at = kMagic.size();
  for (std::uint64_t* number : {&envelope.sender, &envelope.receiver, &envelope.session, &envelope.number}) {
    for (unsigned shift = 0; shift < 64; shift += 8) {
      *number |= std::uint64_t{static_cast<unsigned char>(letter[at++])} << shift;
    }
  }
  if (!same_signature(letter.substr(content.size()), signature_of(content, sign))) {
    opened.flaw = Flaw::unsigned_letter;
  }
  return opened;
}

std::map<Flaw, std::uint64_t> Wastebasket::take(os::Time now) {
  if (counts_.empty() || now < next_) {
    return {};
  }
  next_ = now + std::chrono::seconds(1);
  return std::exchange(counts_, {});
}

std::string_view name_of(Flaw flaw) {
  constexpr auto kNames = std::to_array<std::string_view>({"garbage", "oversized", "unsigned", "replayed"});
  return kNames.at(static_cast<std::size_t>(flaw));
}

}  // namespace instep::cluster
