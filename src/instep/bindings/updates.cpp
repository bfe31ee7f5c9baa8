// Listeners for the updates of optimizers. They run with cold caches, where Python's own calls and those
// through pybind11 would cost a small model's step half a percent each.

#include <algorithm>
#include <unordered_map>

#include "instep/bindings/bindings.hpp"
#include "instep/rank/member.hpp"
#include "instep/rank/step_finder.hpp"

namespace instep::bindings {
namespace {

PyObject* count_update(PyObject* /*self*/, PyObject* optimizer) try {
  static rank::StepFinder finder;
  rank::Member* member = rank::Member::current();
  if (finder.begins_step(optimizer) && member != nullptr) {
    member->meter().count(journal::Milestone::update);
  }
  Py_RETURN_NONE;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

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

py::object function_of(PyMethodDef& definition, py::handle self) {
  PyObject* function = PyCFunction_New(&definition, self.ptr());
  if (function == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace

void bind_updates(py::module_& module) {
  static PyMethodDef counting{"count_update", count_update, METH_O, nullptr};
  static PyMethodDef waking{"wake_unless_napping", wake_unless_napping, METH_O, nullptr};
  module.attr("count_update") = function_of(counting, module);
  module.def("with_naps", [](const py::function& sleeper) { return function_of(waking, sleeper); });
  module.def("nap", [](std::uintptr_t optimizer, std::uint64_t length, decltype(Nap::flags) flags) {
    naps[optimizer] = {.length = length, .flags = std::move(flags)};
  });
  module.def("drop_nap", [](std::uintptr_t optimizer) { naps.erase(optimizer); });
}

}  // namespace instep::bindings
