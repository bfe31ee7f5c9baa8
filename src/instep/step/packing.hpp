// The form of what the ranks of different hosts send each other: plain values, and strings with their
// lengths.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace instep::step {

template <typename Value>
void pack(std::string& bytes, const Value& value) {
  static_assert(std::is_trivially_copyable_v<Value>);
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

inline void pack_string(std::string& bytes, std::string_view string) {
  pack<std::uint64_t>(bytes, string.size());
  bytes.append(string);
}

// Throws where the bytes end too soon.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  template <typename Value>
  Value take() {
    Value value{};
    std::memcpy(static_cast<void*>(&value), take_bytes(sizeof(value)).data(), sizeof(value));
    return value;
  }
  std::string_view take_string() { return take_bytes(take<std::uint64_t>()); }

 private:
  std::string_view take_bytes(std::size_t count) {
    if (count > rest_.size()) {
      throw std::runtime_error("a message from another host is cut short");
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace instep::step
