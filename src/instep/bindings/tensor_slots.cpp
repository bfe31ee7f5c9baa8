#include "instep/bindings/tensor_slots.hpp"

#include <algorithm>

#include "instep/rank/torch_reader.hpp"

namespace instep::bindings {
namespace {

using rank::TorchReader;

// Where a tensor's Python object points to its TensorImpl, which differs between versions of torch.
struct TensorLayout {
  PyTypeObject* type = nullptr;
  std::size_t word = 0;
} tensor_layout;

const void* word_of(py::handle object, std::size_t word) {
  return reinterpret_cast<const void* const*>(object.ptr())[word];
}

void learn_tensor_layout(const py::type& base, py::handle sample, std::uintptr_t impl) {
  auto* type = reinterpret_cast<PyTypeObject*>(base.ptr());
  for (std::size_t word = 0; word < type->tp_basicsize / sizeof(void*); ++word) {
    if (reinterpret_cast<std::uintptr_t>(word_of(sample, word)) == impl) {
      tensor_layout = {type, word};
      return;
    }
  }
}

// Null where only Python can be asked.
const void* impl_of(py::handle tensor) {
  const bool known = TorchReader::installed() != nullptr && tensor_layout.type != nullptr &&
                     PyObject_TypeCheck(tensor.ptr(), tensor_layout.type) != 0;
  return known ? word_of(tensor, tensor_layout.word) : nullptr;
}

std::uint64_t form_of(py::handle tensor) {
  if (tensor.is_none()) {
    return 0;
  }
  if (const void* impl = impl_of(tensor)) {
    return TorchReader::installed()->form_of(impl);
  }
  try {
    return py::hash(py::make_tuple(tensor.attr("data_ptr")(), tensor.attr("dtype"), tensor.attr("shape"),
                                   tensor.attr("stride")()));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
    return 0;  // it is sparse, say
  }
}

// Four bytes for each. `ask` is the slow way.
py::bytes versions_of(const py::list& tensors, const py::object& ask) {
  std::vector<std::uint32_t> versions;
  versions.reserve(tensors.size());
  for (const py::handle tensor : tensors) {
    const void* impl = impl_of(tensor);
    versions.push_back(impl != nullptr ? TorchReader::installed()->version_of(impl)
                                       : ask(tensor).cast<std::uint32_t>());
  }
  return {reinterpret_cast<const char*>(versions.data()), versions.size() * sizeof(std::uint32_t)};
}

py::object cpu_generator_memory() {
  const TorchReader* reader = TorchReader::installed();
  return reader == nullptr ? py::object(py::none()) : py::bytes(reader->cpu_generator());
}

py::handle held_by(py::handle holder, py::handle key) {
  PyObject* found = PyDict_GetItem(holder.ptr(), key.ptr());
  return found == nullptr ? Py_None : found;
}

}  // namespace

TensorSlots::TensorSlots(const std::vector<std::pair<py::dict, py::object>>& slots) {
  for (const auto& [holder, key] : slots) {
    const auto tensor = py::reinterpret_borrow<py::object>(held_by(holder, key));
    slots_.push_back({holder, key, tensor, form_of(tensor)});
  }
}

bool TensorSlots::unchanged() const {
  return std::ranges::all_of(slots_, [](const Slot& slot) {
    return held_by(slot.holder, slot.key).is(slot.tensor) && form_of(slot.tensor) == slot.form;
  });
}

ByteRuns::ByteRuns(py::list tensors) : tensors_(std::move(tensors)) {
  for (const py::handle tensor : tensors_) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a tensor's address
    runs_.emplace_back(reinterpret_cast<char*>(tensor.attr("data_ptr")().cast<std::uintptr_t>()),
                       tensor.attr("nbytes").cast<std::size_t>());
  }
}

void ByteRuns::copy_from(const ByteRuns& source) const {
  if (!std::ranges::equal(runs_, source.runs_, {}, &std::span<char>::size, &std::span<char>::size)) {
    throw std::invalid_argument("the tensors differ in size");
  }
  for (std::size_t index = 0; index < runs_.size(); ++index) {
    std::ranges::copy(source.runs_[index], runs_[index].begin());
  }
}

void ByteRuns::append_to(std::vector<std::string_view>& parts) const {
  for (const std::span<char> run : runs_) {
    parts.emplace_back(run.data(), run.size());
  }
}

void bind_tensor_slots(py::module_& module) {
  module.def("learn_tensor_layout", learn_tensor_layout)
      .def("versions_of", versions_of)
      .def("cpu_generator_memory", cpu_generator_memory);
  py::class_<TensorSlots>(module, "TensorSlots")
      .def(py::init<const std::vector<std::pair<py::dict, py::object>>&>())
      .def("unchanged", &TensorSlots::unchanged);
  py::class_<ByteRuns>(module, "ByteRuns").def(py::init<py::list>()).def("copy_from", &ByteRuns::copy_from);
}

}  // namespace instep::bindings
