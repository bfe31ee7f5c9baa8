// Values as bytes, for another host. Numbers are varints, each text goes once, and a time goes as its age,
// since hosts share no clock. A struct takes part through `fields()`, or an overload of `fields_of`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "instep/os/clock.hpp"

namespace instep::cluster::wire {

// Longer durations and ages are cut to this, so that no sum of them overflows.
inline constexpr os::Duration kLongest = std::chrono::hours(24 * 365 * 10);

// Lets overloads of `fields_of` in this namespace be found, wherever they are declared.
struct Tag {};

template <typename T>
auto fields_of(Tag /*tag*/, T& value) -> decltype(value.fields()) {
  return value.fields();
}
template <typename First, typename Second>
auto fields_of(Tag /*tag*/, std::pair<First, Second>& pair) {
  return std::tie(pair.first, pair.second);
}

template <typename T, template <typename...> typename Template>
inline constexpr bool kIs = false;
template <template <typename...> typename Template, typename... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

// A type whose form is not its members in order has `put_own` and `take_own`.
class Writer {
 public:
  explicit Writer(os::Time now) : now_(now) {}

  template <typename T>
  void put(const T& value) {
    if constexpr (requires { put_own(*this, value); }) {
      put_own(*this, value);
    } else if constexpr (std::is_enum_v<T>) {
      put(static_cast<std::underlying_type_t<T>>(value));
    } else if constexpr (std::is_unsigned_v<T>) {
      put_number(value);
    } else if constexpr (std::is_integral_v<T>) {
      const auto wide = static_cast<std::int64_t>(value);
      put_number((static_cast<std::uint64_t>(wide) << 1U) ^ static_cast<std::uint64_t>(wide >> 63U));
    } else if constexpr (std::is_same_v<T, os::Duration>) {
      put_number(std::clamp(value, os::Duration{}, kLongest) / std::chrono::microseconds(1));
    } else if constexpr (std::is_same_v<T, os::Time>) {
      put(now_ - std::clamp(value, now_ - kLongest, now_));
    } else if constexpr (std::is_same_v<T, std::string>) {
      put_text(value);
    } else if constexpr (kIs<T, std::optional>) {
      put(value.has_value());
      if (value) {
        put(*value);
      }
    } else if constexpr (kIs<T, std::variant>) {
      put(value.index());
      std::visit([this](const auto& held) { this->put(held); }, value);
    } else if constexpr (kIs<T, std::vector>) {
      put(value.size());
      std::ranges::for_each(value, [this](const auto& item) { this->put(item); });
    } else {
      // `fields` serves the reader too, and nothing is changed here.
      std::apply([this](const auto&... field) { (this->put(field), ...); },
                 fields_of(Tag{}, const_cast<T&>(value)));
    }
  }

  std::string finish() && { return std::move(bytes_); }

 private:
  void put_number(std::uint64_t number);
  void put_text(const std::string& text);

  os::Time now_;
  std::string bytes_;
  std::unordered_map<std::string, std::uint64_t> texts_;
};

// After the first fault it gives only zeros, and `whole` is false.
class Reader {
 public:
  Reader(std::string_view bytes, os::Time now) : bytes_(bytes), now_(now) {}

  template <typename T>
  void take(T& value) {
    if constexpr (requires { take_own(*this, value); }) {
      take_own(*this, value);
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(next<std::underlying_type_t<T>>());
      if constexpr (requires { last_of(Tag{}, T{}); }) {
        require(value >= T{} && value <= last_of(Tag{}, T{}));
      }
    } else if constexpr (std::is_unsigned_v<T>) {
      const std::uint64_t number = take_number();
      value = static_cast<T>(number);
      require(value == number);
    } else if constexpr (std::is_integral_v<T>) {
      const std::uint64_t number = take_number();
      const auto wide = static_cast<std::int64_t>((number >> 1U) ^ (0 - (number & 1U)));
      value = static_cast<T>(wide);
      require(value == wide);
    } else if constexpr (std::is_same_v<T, os::Duration>) {
      constexpr std::uint64_t kMost = kLongest / std::chrono::microseconds(1);
      value = std::chrono::microseconds(std::min(take_number(), kMost));
    } else if constexpr (std::is_same_v<T, os::Time>) {
      value = now_ - next<os::Duration>();
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take_text();
    } else if constexpr (kIs<T, std::optional>) {
      value = next<bool>() ? T(next<typename T::value_type>()) : std::nullopt;
    } else if constexpr (kIs<T, std::variant>) {
      take_alternative<0>(value, take_number());
    } else if constexpr (kIs<T, std::vector>) {
      const std::uint64_t size = take_number();
      value.resize(require(size <= bytes_.size()) && afford(size * sizeof(value[0])) ? size : 0);
      std::ranges::for_each(value, [this](auto& item) { this->take(item); });
    } else {
      std::apply([this](auto&... field) { (this->take(field), ...); }, fields_of(Tag{}, value));
    }
  }

  template <typename T>
  T next() {
    T value{};
    take(value);
    return value;
  }

  bool require(bool condition);
  // A few bytes can stand for much memory, so that is limited too.
  bool afford(std::size_t memory);
  [[nodiscard]] bool whole() const { return !failed_ && bytes_.empty(); }

 private:
  static constexpr std::size_t kMaxMemory = std::size_t{64} << 20U;

  template <std::size_t Index, typename Variant>
  void take_alternative(Variant& value, std::uint64_t index) {
    if constexpr (Index == std::variant_size_v<Variant>) {
      require(false);
    } else if (index == Index) {
      take(value.template emplace<Index>());
    } else {
      take_alternative<Index + 1>(value, index);
    }
  }

  std::uint64_t take_number();
  std::string_view take_text();

  std::string_view bytes_;
  os::Time now_;
  std::vector<std::string_view> texts_;
  std::size_t memory_ = 0;
  bool failed_ = false;
};

}  // namespace instep::cluster::wire
