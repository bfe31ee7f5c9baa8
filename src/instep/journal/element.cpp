#include "instep/journal/element.hpp"

#include <array>

namespace instep::journal {
namespace {

struct Element {
  std::string_view name;
  std::size_t size;
};

constexpr auto kElements = std::to_array<Element>({
    {"bool", 1},          {"uint8", 1},           {"int8", 1},        {"uint16", 2},
    {"int16", 2},         {"uint32", 4},          {"int32", 4},       {"uint64", 8},
    {"int64", 8},         {"float16", 2},         {"bfloat16", 2},    {"float32", 4},
    {"float64", 8},       {"complex32", 4},       {"complex64", 8},   {"complex128", 16},
    {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2", 1}, {"float8_e5m2fnuz", 1},
    {"bytes", 1},
});
static_assert(kElements.size() == static_cast<std::size_t>(DType::bytes) + 1);

constexpr auto kReduceOps = std::to_array<std::string_view>(
    {"", "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"});

// Values come from memory that a crashing rank may have overwritten.
const Element& element(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kElements.size() ? kElements[index] : kElements.back();
}

}  // namespace

std::size_t size_of(const DType& dtype) { return element(dtype).size; }

std::string_view name_of(const DType& dtype) { return element(dtype).name; }

std::string_view name_of(const ReduceOp& op) {
  const auto index = static_cast<std::size_t>(op);
  return index < kReduceOps.size() ? kReduceOps[index] : "";
}

}  // namespace instep::journal
