// The parts of the module `instep._core`.
#pragma once

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace instep::bindings {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_activity(py::module_& module);
void bind_naps(py::module_& module);
void bind_job(py::module_& module);
void bind_loader(py::module_& module);
void bind_member(py::module_& module);
void bind_recovery(py::module_& module);
void bind_source(py::module_& module);
void bind_supervisor(py::module_& module);
void bind_tensor_slots(py::module_& module);

// `self` is the function's first argument.
inline py::object function_of(PyMethodDef& definition, py::handle self) {
  PyObject* function = PyCFunction_New(&definition, self.ptr());
  if (function == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(function);
}

// Paths and messages need not be UTF-8. Python passes them in as bytes, and gets them back as os.fsdecode
// would.
inline py::str decoded(const std::string& bytes) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "surrogateescape"));
}

}  // namespace instep::bindings
