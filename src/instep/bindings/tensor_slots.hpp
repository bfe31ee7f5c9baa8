// Looks at and copies a model's buffers in every step, without linking torch. Through Python, each of
// hundreds would cost more than its bytes do.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "instep/bindings/bindings.hpp"

namespace instep::bindings {

// Places in dicts, and what they held when this was made.
class TensorSlots {
 public:
  // Each slot is a dict and a key.
  explicit TensorSlots(const std::vector<std::pair<py::dict, py::object>>& slots);

  // Whether each holds the same object, with the same memory and form.
  [[nodiscard]] bool unchanged() const;

 private:
  struct Slot {
    py::object holder, key, tensor;
    std::uint64_t form = 0;
  };

  std::vector<Slot> slots_;
};

// The bytes of contiguous tensors in host memory. Whoever makes it must know that they have not moved.
class ByteRuns {
 public:
  explicit ByteRuns(py::list tensors);

  void copy_from(const ByteRuns& source) const;
  void append_to(std::vector<std::string_view>& parts) const;

 private:
  py::list tensors_;  // keeps them alive
  std::vector<std::span<char>> runs_;
};

}  // namespace instep::bindings
