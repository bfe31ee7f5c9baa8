// The loader's part of the module.

#include "instep/bindings/bindings.hpp"
#include "instep/loader/crew.hpp"
#include "instep/loader/worker.hpp"

extern "C" InstepPythonLayout instep_python_layout();

namespace instep::bindings {
namespace {

using loader::Block;
using loader::Crew;
using loader::Worker;
using Descriptors = std::array<int, 4>;

// Shows memory to Python. It is written against the C API, since a batch makes one for each tensor.
struct Memory {
  PyObject head;
  Block block;
};
PyTypeObject* memory_type = nullptr;

void free_memory(PyObject* self) {
  reinterpret_cast<Memory*>(self)->block.~Block();
  PyObject_Free(self);
  Py_DECREF(memory_type);
}

int view_memory(PyObject* self, Py_buffer* view, int flags) {
  const Block& block = reinterpret_cast<Memory*>(self)->block;
  return PyBuffer_FillInfo(view, self, block.data.get(), static_cast<Py_ssize_t>(block.size), 0, flags);
}

py::object shown(Block block) {
  Memory* memory = PyObject_New(Memory, memory_type);
  if (memory == nullptr) {
    throw py::error_already_set();
  }
  new (&memory->block) Block(std::move(block));
  return py::reinterpret_steal<py::object>(&memory->head);
}

py::object memory_at(std::uintptr_t address, std::uint64_t size, py::object owner) {
  auto* data = reinterpret_cast<std::byte*>(address);  // NOLINT(*-no-int-to-ptr)
  return shown({{data, [kept = std::move(owner)](std::byte*) {}}, size});
}

py::object as_tuple(std::optional<loader::Delivery> delivery) {
  if (!delivery) {
    return py::none();
  }
  py::list parts;
  for (Block& part : delivery->message.parts) {
    parts.append(shown(std::move(part)));
  }
  return py::make_tuple(delivery->worker, delivery->number, py::bytes(delivery->message.bytes), parts);
}

py::object take(Crew& crew) {
  return as_tuple(crew.take([](os::Bell& bell, os::Bell::Ticket armed, os::Time deadline) {
    const py::gil_scoped_release unlocked;
    bell.sleep(armed, deadline);
  }));
}

py::list stack_of(const Crew& crew, int worker, pid_t pid) {
  py::list frames;
  for (const journal::Frame& frame : crew.stack(worker, pid)) {
    frames.append(py::make_tuple(decoded(frame.file), frame.line, decoded(frame.function)));
  }
  return frames;
}

py::object next_task(Worker& worker) {
  std::optional<std::string> task;
  {
    const py::gil_scoped_release unlocked;
    task = worker.next_task();
  }
  return task ? py::object(py::bytes(*task)) : py::none();
}

// The buffers are those that pickle has left out of the bytes.
void send(Worker& worker, const py::bytes& bytes, const py::list& buffers) {
  std::vector<std::span<const std::byte>> parts;
  for (const py::handle buffer : buffers) {
    const Py_buffer* view = PyPickleBuffer_GetBuffer(buffer.ptr());
    if (view == nullptr) {
      throw py::error_already_set();
    }
    parts.emplace_back(static_cast<const std::byte*>(view->buf), view->len);
  }
  worker.send(static_cast<std::string_view>(bytes), parts);
}

void bind_crew(py::module_& module) {
  py::class_<Crew>(module, "Crew")
      .def(py::init<int, int, bool, os::Duration>())
      .def("hire",
           [](Crew& crew, int worker) {
             const loader::Contract contract = crew.hire(worker);
             return Descriptors{contract.board, contract.desk, contract.tasks, contract.batches};
           })
      .def("started", &Crew::started)
      .def("begin_pass", &Crew::begin_pass)
      .def("has_vacancy", &Crew::has_vacancy)
      .def("submit", &Crew::submit)
      .def("finish_tasks", &Crew::finish_tasks)
      .def("retire", &Crew::retire)
      .def("awaited", [](const Crew& crew) { return crew.schedule().awaited(); })
      .def("turn", [](const Crew& crew) { return crew.schedule().turn(); })
      .def("peek", [](Crew& crew) { return as_tuple(crew.peek()); })
      .def("take", take)
      .def("has_delivered", &Crew::has_delivered)
      .def("is_overdue", &Crew::is_overdue)
      .def("whereabouts",
           [](const Crew& crew, int worker) {
             const loader::Whereabouts at = crew.whereabouts(worker);
             return std::pair(at.number, at.position);
           })
      .def("stack", stack_of)
      .def("last_words", [](const Crew& crew, int worker) { return decoded(crew.last_words(worker)); })
      .def("blame", &Crew::blame)
      .def("give_up_batch", &Crew::give_up_batch)
      .def("dismiss", &Crew::dismiss)
      .def("abandon", &Crew::abandon)
      .def("close", &Crew::close);
}

void bind_worker(py::module_& module) {
  py::class_<Worker>(module, "Worker")
      .def(py::init([](const Descriptors& given) {
        return std::make_unique<Worker>(loader::Contract{given[0], given[1], given[2], given[3]},
                                        instep_python_layout());
      }))
      .def("end_with_rank", &Worker::end_with_rank)
      .def_static("keep_freed_memory", &Worker::keep_freed_memory)
      .def("next_task", next_task)
      .def("allocate", [](Worker& worker, std::uint64_t size) { return shown(worker.allocate(size)); })
      .def("send", send)
      .def("note_progress", &Worker::note_progress)
      .def("begin_last_words", &Worker::begin_last_words)
      .def("position", [](const py::object& self) {
        auto& position = self.cast<Worker&>().desk().position;
        return memory_at(reinterpret_cast<std::uintptr_t>(&position), sizeof position, self);
      });
}

}  // namespace

void bind_loader(py::module_& module) {
  static std::array<PyType_Slot, 3> slots{{{Py_tp_dealloc, reinterpret_cast<void*>(free_memory)},
                                           {Py_bf_getbuffer, reinterpret_cast<void*>(view_memory)},
                                           {0, nullptr}}};
  static PyType_Spec spec{"instep._core.Memory", sizeof(Memory), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          slots.data()};
  memory_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (memory_type == nullptr) {
    throw py::error_already_set();
  }
  module.def("memory_at", memory_at);

  using loader::Culprit, loader::Failure, loader::Stage;
  py::enum_<Failure>(module, "Failure")
      .value("KILLED", Failure::killed)
      .value("CRASHED", Failure::crashed)
      .value("TIMED_OUT", Failure::timed_out);
  py::enum_<Culprit>(module, "Culprit")
      .value("CHANCE", Culprit::chance)
      .value("SAMPLE", Culprit::sample)
      .value("BATCH", Culprit::batch);
  module.attr("BOOTING") = static_cast<int>(Stage::booting);
  module.attr("STARTING") = static_cast<int>(Stage::starting);
  module.attr("LOADING") = static_cast<int>(Stage::loading);
  module.attr("COLLATING") = static_cast<int>(Stage::collating);
  bind_crew(module);
  bind_worker(module);
}

}  // namespace instep::bindings
