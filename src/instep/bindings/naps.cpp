// Lets a Python listener sleep through an optimizer's updates. They come with cold caches, where a call of
// Python or through pybind11 would cost a small model's step half a percent.

#include <algorithm>
#include <unordered_map>

#include "instep/bindings/bindings.hpp"

namespace instep::bindings {
namespace {

// Updates of one optimizer that the sleeper need not hear of.
struct Nap {
  std::uint64_t length = 0;
  std::uint64_t slept = 0;
  std::vector<std::pair<py::weakref, py::str>> flags;  // it ends early unless all these attributes are True

  [[nodiscard]] bool goes_on() const {
    return slept < length && std::ranges::all_of(flags, [](const auto& flag) {
             const auto owner = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(flag.first.ptr()));
             const auto value = py::reinterpret_steal<py::object>(
                 owner ? PyObject_GenericGetAttr(owner.ptr(), flag.second.ptr()) : nullptr);
             if (!value) {
               PyErr_Clear();
             }
             return value.ptr() == Py_True;
           });
  }
};

// By the optimizer's id. It is never destroyed, since Python has ended by then.
std::unordered_map<std::uintptr_t, Nap>& naps = *new std::unordered_map<std::uintptr_t, Nap>;

PyObject* wake_unless_napping(PyObject* sleeper, PyObject* optimizer) {
  std::uint64_t slept = 0;
  if (const auto nap = naps.find(reinterpret_cast<std::uintptr_t>(optimizer)); nap != naps.end()) {
    if (nap->second.goes_on()) {
      ++nap->second.slept;
      Py_RETURN_NONE;
    }
    slept = naps.extract(nap).mapped().slept;
  }
  return PyObject_CallFunction(sleeper, "OK", optimizer, static_cast<unsigned long long>(slept));
}

}  // namespace

void bind_naps(py::module_& module) {
  static PyMethodDef waking{"wake_unless_napping", wake_unless_napping, METH_O, nullptr};
  module.def("with_naps", [](const py::function& sleeper) { return function_of(waking, sleeper); });
  module.def("nap", [](std::uintptr_t optimizer, std::uint64_t length, decltype(Nap::flags) flags) {
    naps[optimizer] = {.length = length, .flags = std::move(flags)};
  });
  module.def("drop_nap", [](std::uintptr_t optimizer) { naps.erase(optimizer); });
}

}  // namespace instep::bindings
