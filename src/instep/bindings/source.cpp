// The frozen source's side of the module.

#include <fcntl.h>

#include "instep/bindings/bindings.hpp"
#include "instep/source/snapshot.hpp"

namespace instep::bindings {
namespace {

// A path as Python's `open` takes it.
struct Path {
  std::string bytes;
};

std::optional<std::string> path_in(PyObject* object) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(object, &encoded) == 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  return py::reinterpret_steal<py::bytes>(encoded);
}

}  // namespace
}  // namespace instep::bindings

template <>
struct pybind11::detail::type_caster<instep::bindings::Path> {
  PYBIND11_TYPE_CASTER(instep::bindings::Path, const_name("str"));

  // What cannot be a path names no file.
  bool load(handle object, bool /*convert*/) {
    value.bytes = instep::bindings::path_in(object.ptr()).value_or("/");
    return true;
  }
};

namespace instep::bindings {
namespace {

using source::Snapshot;

// The GIL guards this, and every use of a snapshot.
std::weak_ptr<Snapshot> told_of_writes;

py::str path_object(const std::string& path) {
  return py::reinterpret_steal<py::str>(PyUnicode_DecodeFSDefaultAndSize(path.data(), std::ssize(path)));
}

// An audit hook written in Python would slow every `id()`, and torch.compile would trace it.
int on_audit_event(const char* event, PyObject* arguments, void* /*unused*/) {
  if (event[0] != 'o' || !PyTuple_Check(arguments) || PyTuple_GET_SIZE(arguments) < 3) {
    return 0;
  }
  const std::string_view name = event;
  PyObject* flags = PyTuple_GET_ITEM(arguments, 2);
  const bool opens =
      name == "open" && PyLong_Check(flags) && (PyLong_AsUnsignedLongMask(flags) & (O_WRONLY | O_RDWR)) != 0;
  if (!opens && name != "os.rename" && name != "os.link" && name != "os.symlink") {
    return 0;
  }
  try {
    const auto snapshot = told_of_writes.lock();
    const auto path = path_in(PyTuple_GET_ITEM(arguments, opens ? 0 : 1));
    if (snapshot && path && (path->ends_with(".py") || (!opens && !path->ends_with(".pyc")))) {
      snapshot->note_write(*path);
    }
  } catch (const std::exception&) {
    // The program's write must go ahead all the same.
  }
  return 0;
}

void watch_writes(const std::shared_ptr<Snapshot>& snapshot) {
  [[maybe_unused]] static const int added = PySys_AddAuditHook(on_audit_event, nullptr);
  PyErr_Clear();  // another hook may have refused ours
  told_of_writes = snapshot;
}

// Only these functions, since the rest of the module raises RuntimeError for the same exception.
template <typename Call>
auto raising_os_error(const Call& call) {
  try {
    return call();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

source::Search make_search(const std::vector<Path>& roots, const std::vector<Path>& skipped,
                           const Path& home) {
  source::Search search{.home = home.bytes};
  for (const Path& root : roots) {
    search.roots.push_back(root.bytes);
  }
  for (const Path& folder : skipped) {
    search.skipped.push_back(folder.bytes);
  }
  return search;
}

void freeze(const Path& folder, const source::Search& search, const Path& earlier) {
  raising_os_error([&] {
    const py::gil_scoped_release unlocked;
    source::freeze(folder.bytes, search, earlier.bytes);
  });
}

std::shared_ptr<Snapshot> open_snapshot(const Path& folder, std::int64_t launched) {
  return raising_os_error([&] {
    return std::make_shared<Snapshot>(folder.bytes, source::FileTime(std::chrono::nanoseconds(launched)));
  });
}

template <auto question>
bool ask(Snapshot& snapshot, const Path& path) {
  return raising_os_error([&] { return (snapshot.*question)(path.bytes); });
}

bool runs_edited_file(const Snapshot& snapshot) {
  return raising_os_error([&] { return snapshot.runs_edited_file(); });
}

py::object frozen_text(Snapshot& snapshot, const Path& path) {
  const auto text = raising_os_error([&] { return snapshot.read(path.bytes); });
  return text ? py::object(py::bytes(*text)) : py::none();
}

// Other threads go on meanwhile, since the disk may be stuck.
py::object read_frozen(const Path& folder, std::int64_t launched, const Path& path) {
  const auto text = raising_os_error([&] {
    const py::gil_scoped_release unlocked;
    return Snapshot(folder.bytes, source::FileTime(std::chrono::nanoseconds(launched))).read(path.bytes);
  });
  return text ? py::object(py::bytes(*text)) : py::none();
}

py::str real_path(const Snapshot& snapshot, const Path& path) {
  return path_object(snapshot.real_path(path.bytes).value_or(path.bytes));
}

void cover(Snapshot& snapshot, const source::Search& search) {
  raising_os_error([&] { snapshot.cover(search); });
}

// Python code cannot call something without staying on the stack below it.
py::cpp_function calling_result_of(const py::function& prepare) {
  return py::cpp_function([prepare](const py::args&) { return prepare()(); });
}

}  // namespace

void bind_source(py::module_& module) {
  py::register_local_exception<source::TooLarge>(module, "TooLarge");
  py::class_<source::Search>(module, "Search").def(py::init(&make_search));
  py::class_<Snapshot, std::shared_ptr<Snapshot>>(module, "Snapshot")
      .def(py::init(&open_snapshot))
      .def("real_path", real_path)
      .def("has_file", ask<&Snapshot::has_file>)
      .def("has_folder", ask<&Snapshot::has_folder>)
      .def("differs", ask<&Snapshot::differs>)
      .def("is_foreign_addition", ask<&Snapshot::is_foreign_addition>)
      .def("claim_notice_of_edit", ask<&Snapshot::claim_notice_of_edit>)
      .def("note_load", ask<&Snapshot::note_load>)
      .def("may_use_bytecode", ask<&Snapshot::may_use_bytecode>)
      .def("runs_edited_file", runs_edited_file)
      .def("read", frozen_text)
      .def("cover", cover)
      .def("watch_writes", watch_writes);
  module.def("freeze", freeze);
  module.def("read_frozen", read_frozen);
  module.def("calling_result_of", calling_result_of);
}

}  // namespace instep::bindings
