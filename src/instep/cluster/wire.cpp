#include "instep/cluster/wire.hpp"

namespace instep::cluster::wire {
namespace {

constexpr unsigned kBitsPerByte = 7;
constexpr std::uint64_t kMore = 1U << kBitsPerByte;

}  // namespace

void Writer::put_number(std::uint64_t number) {
  for (; number >= kMore; number >>= kBitsPerByte) {
    bytes_ += static_cast<char>(number | kMore);
  }
  bytes_ += static_cast<char>(number);
}

// An odd number names an earlier text, and an even one is twice the size of a new text.
void Writer::put_text(const std::string& text) {
  const auto [known, is_new] = texts_.try_emplace(text, texts_.size());
  put_number(is_new ? text.size() * 2 : known->second * 2 + 1);
  if (is_new) {
    bytes_ += text;
  }
}

bool Reader::require(bool condition) {
  if (!condition) {
    failed_ = true;
    bytes_ = {};
  }
  return condition;
}

bool Reader::afford(std::size_t memory) {
  memory_ += std::min(memory, kMaxMemory + 1);
  return require(memory_ <= kMaxMemory);
}

std::uint64_t Reader::take_number() {
  std::uint64_t number = 0;
  for (unsigned shift = 0; require(shift < 64 && !bytes_.empty()); shift += kBitsPerByte) {
    const std::uint64_t byte = static_cast<unsigned char>(bytes_[0]);
    bytes_.remove_prefix(1);
    number |= (byte % kMore) << shift;
    if (byte < kMore) {
      return number;
    }
  }
  return 0;
}

std::string_view Reader::take_text() {
  const std::uint64_t number = take_number();
  const std::uint64_t half = number / 2;
  if (number % 2 == 1) {
    return require(half < texts_.size()) && afford(texts_[half].size()) ? texts_[half] : "";
  }
  if (failed_ || !require(half <= bytes_.size()) || !afford(half + sizeof(std::string_view))) {
    return "";
  }
  texts_.push_back(bytes_.substr(0, half));
  bytes_.remove_prefix(half);
  return texts_.back();
}

}  // namespace instep::cluster::wire
