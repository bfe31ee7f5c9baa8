#include "instep/journal/protocol.hpp"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace instep::journal {
namespace {

// Both ends are on one host, so plain values travel as they lie in memory.
template <typename T>
void put(std::string& out, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(value));
  } else {
    put(out, static_cast<std::uint32_t>(value.size()));
    for (const auto& item : value) {
      put(out, item);
    }
  }
}

template <typename T>
bool take(std::string_view& in, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    if (in.size() < sizeof(value) || (std::is_same_v<T, bool> && static_cast<unsigned char>(in[0]) > 1)) {
      return false;
    }
    std::memcpy(&value, in.data(), sizeof(value));
    in.remove_prefix(sizeof(value));
    return true;
  } else {
    std::uint32_t size = 0;
    if (!take(in, size) || size > in.size()) {
      return false;
    }
    value.resize(size);
    return std::all_of(value.begin(), value.end(), [&](auto& item) { return take(in, item); });
  }
}

template <std::size_t Index = 0>
std::optional<Request> take_request(std::string_view in, std::size_t index) {
  if constexpr (Index == std::variant_size_v<Request>) {
    return std::nullopt;
  } else {
    if (index != Index) {
      return take_request<Index + 1>(in, index);
    }
    std::variant_alternative_t<Index, Request> request;
    const bool whole = std::apply([&](auto&... field) { return (take(in, field) && ...); }, request.fields());
    return whole && in.empty() ? std::optional<Request>(std::move(request)) : std::nullopt;
  }
}

}  // namespace

std::string encode(Request request) {
  std::string out;
  put(out, static_cast<std::uint8_t>(request.index()));
  std::visit(
      [&](auto& message) { std::apply([&](auto&... field) { (put(out, field), ...); }, message.fields()); },
      request);
  return out;
}

std::optional<Request> decode_request(std::string_view bytes) {
  std::uint8_t index = 0;
  return take(bytes, index) ? take_request(bytes, index) : std::nullopt;
}

std::string encode_reply(std::uint64_t value) {
  std::string out;
  put(out, value);
  return out;
}

std::optional<std::uint64_t> decode_reply(std::string_view bytes) {
  std::uint64_t value = 0;
  return take(bytes, value) && bytes.empty() ? std::optional(value) : std::nullopt;
}

}  // namespace instep::journal
