// A rank's meter, and the supervisor's surveys of it.

#include "instep/bindings/bindings.hpp"
#include "instep/rank/member.hpp"
#include "instep/rank/step_finder.hpp"
#include "instep/supervisor/events.hpp"

namespace instep::bindings {
namespace {

using namespace pybind11::literals;

journal::Meter* own_meter() {
  rank::Member* member = rank::Member::current();
  return member == nullptr ? nullptr : &member->meter();
}

PyObject* count_update(PyObject* /*self*/, PyObject* optimizer) try {
  static rank::StepFinder finder;
  journal::Meter* meter = own_meter();
  if (finder.begins_step(optimizer) && meter != nullptr) {
    meter->count(journal::Milestone::update);
  }
  Py_RETURN_NONE;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

// Through the C API, since pybind11 would turn each StopIteration into a C++ exception.
PyObject* call_as_wait_for_data(PyObject* method, PyObject* const* arguments, Py_ssize_t count,
                                PyObject* names) {
  journal::Meter* meter = own_meter();
  if (meter == nullptr) {
    return PyObject_Vectorcall(method, arguments, count, names);
  }
  const journal::Meter::Wait wait(*meter, journal::Awaited::data);
  return PyObject_Vectorcall(method, arguments, count, names);
}

// It adds no Python frame, which tracebacks, warnings and torch.compile would see.
py::object waits_for_data(const py::object& method) {
  static PyMethodDef definition{
      "waits_for_data", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_as_wait_for_data)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  PyObject* bindable = PyInstanceMethod_New(function_of(definition, method).ptr());
  if (bindable == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(bindable);
}

double seconds_of(os::Duration duration) { return std::chrono::duration<double>(duration).count(); }

py::dict survey_of(const supervisor::Event& event) {
  py::list ranks;
  for (const supervisor::RankSurvey& it : event.survey.ranks) {
    ranks.append(py::dict(
        "rank"_a = it.rank, "pid"_a = it.pid, "state"_a = it.state, "what"_a = decoded(it.what),
        "file"_a = decoded(it.line.file), "line"_a = it.line.line, "waited"_a = seconds_of(it.waited),
        "awaits"_a = it.awaits, "counts"_a = it.counts, "step"_a = it.step,
        "idle"_a = it.idle ? std::optional(seconds_of(*it.idle)) : std::nullopt, "memory"_a = it.memory,
        "on_device"_a = it.on_device, "steps"_a = it.steps, "timed"_a = it.timed_steps,
        "stepping"_a = seconds_of(it.stepping), "length"_a = seconds_of(it.length),
        "peers"_a = seconds_of(it.peers), "data"_a = seconds_of(it.data)));
  }
  const supervisor::Survey& survey = event.survey;
  return py::dict("host"_a = decoded(survey.host), "job"_a = decoded(survey.job),
                  "generation"_a = survey.generation, "world_size"_a = survey.world_size, "ranks"_a = ranks);
}

}  // namespace

void bind_activity(py::module_& module) {
  // It runs with cold caches, where a call through pybind11 would cost a small model's step half a percent.
  static PyMethodDef counting{"count_update", count_update, METH_O, nullptr};
  module.attr("count_update") = function_of(counting, module);
  module.def("waits_for_data", waits_for_data);
  module.def("count_commit", [](std::uint64_t step) {
    if (journal::Meter* meter = own_meter()) {
      meter->show_job_step(step);
      meter->count(journal::Milestone::commit);
    }
  });
  module.def("survey_of", survey_of);
}

}  // namespace instep::bindings
