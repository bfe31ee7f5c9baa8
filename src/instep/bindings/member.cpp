// The rank's side of the module.

#include "instep/rank/member.hpp"

#include "instep/bindings/bindings.hpp"

extern "C" InstepPythonLayout instep_python_layout();

namespace instep::bindings {
namespace {

using journal::GroupId;
using rank::Member;

void* this_thread_state() { return PyGILState_GetThisThreadState(); }
void* no_thread_state() { return nullptr; }

Member& connect(const std::string& socket_name, std::vector<std::string> library_folders) {
  const InstepPythonLayout layout = instep_python_layout();
  const py::gil_scoped_release unlocked;
  return Member::connect(socket_name, {layout, std::move(library_folders)},
                         layout.first_thread == 0 ? no_thread_state : this_thread_state);
}

// Each frame's file, function and line, from the innermost.
using Stack = std::vector<std::tuple<std::string, std::string, int>>;

std::vector<journal::Frame> frames_of(const Stack& stack) {
  std::vector<journal::Frame> frames;
  frames.reserve(stack.size());
  for (const auto& [file, function, line] : stack) {
    frames.push_back({file, function, line});
  }
  return frames;
}

bool report(Member& member, journal::Raised::Cause cause, std::string type, std::string message,
            std::string traceback, std::string hint, const Stack& stack) {
  return member.report({cause, std::move(type), std::move(message), std::move(traceback), std::move(hint)},
                       frames_of(stack));
}

std::optional<std::ptrdiff_t> users_depth(const Member& member, const Stack& stack) {
  const std::vector<journal::Frame> frames = frames_of(stack);
  const journal::Frame* frame = member.interpreter().users_frame(frames);
  return frame == nullptr ? std::nullopt : std::optional(frame - frames.data());
}

std::shared_ptr<rank::Team> make_team(Member& member, std::uintptr_t handle, const py::function& connect) {
  const py::gil_scoped_release unlocked;
  return member.make_team(handle, [&] {
    const py::gil_scoped_acquire locked;
    return connect().cast<std::uintptr_t>();
  });
}

void note(Member& member, std::string event, std::string text, std::string details) {
  member.note({std::move(event), std::move(text), std::move(details)});
}

void show_replica(Member& member, std::uintptr_t handle, std::uint64_t subject, std::uint64_t updates,
                  std::vector<std::string> names, const std::vector<std::pair<float, float>>& marks) {
  journal::Glimpse glimpse{subject, updates, std::move(names)};
  for (const auto& [projection, norm] : marks) {
    glimpse.marks.push_back({projection, norm});
  }
  member.show_replica(handle, std::move(glimpse));
}

}  // namespace

void bind_member(py::module_& module) {
  using Cause = journal::Raised::Cause;
  using Reuse = journal::AskReuse::Answer;
  py::enum_<GroupId>(module, "GroupId").value("NONE", GroupId::none);
  py::enum_<Cause>(module, "Cause")
      .value("OWN", Cause::own)
      .value("OWN_BEFORE_ECHO", Cause::own_before_echo)
      .value("ECHO", Cause::echo);
  py::enum_<Reuse>(module, "Reuse")
      .value("FIRST_USE", Reuse::first_use)
      .value("REUSED", Reuse::reused)
      .value("RANK_0_IS_LATE", Reuse::reused_and_rank_0_is_late);
  const py::class_<journal::Site> site(module, "Site");
  module.attr("ECHO_PREFIX") = rank::kEchoPrefix;

  py::class_<Member, std::unique_ptr<Member, py::nodelete>>(module, "Member")
      .def_static("connect", connect, py::return_value_policy::reference)
      .def_static("current", &Member::current, py::return_value_policy::reference)
      .def("begin_world", &Member::begin_world, WithoutGil())
      .def("ask_reuse", &Member::ask_reuse, WithoutGil())
      .def_property_readonly("ranks_per_host", &Member::ranks_per_host)
      .def_property_readonly("earlier_worlds", &Member::earlier_worlds)
      .def_property_readonly("ended_world", &Member::ended_world)
      .def("note_pause", &Member::note_pause, WithoutGil())
      .def("begin_group", &Member::begin_group, WithoutGil())
      .def("attach", &Member::attach, WithoutGil())
      .def("abandon", &Member::abandon, WithoutGil())
      .def("close", &Member::close, WithoutGil())
      .def("make_team", make_team)
      .def("note", note, WithoutGil())
      .def("show_data_wait", &Member::show_data_wait)
      .def("users_line", &Member::users_line)
      .def("users_depth", users_depth)
      .def("show_replica", show_replica, WithoutGil())
      .def("note_repeated_order", &Member::note_repeated_order, WithoutGil())
      .def("report", report, WithoutGil())
      .def("note_exit_call", &Member::note_exit_call)
      .def("note_return", &Member::note_return, WithoutGil())
      .def(
          "may_leave",
          [](Member& member, std::vector<pid_t> threads, std::vector<pid_t> children,
             std::vector<std::string> names) {
            return member.may_leave({std::move(threads), std::move(children), std::move(names)});
          },
          WithoutGil())
      .def("exit", &Member::exit, WithoutGil());
}

}  // namespace instep::bindings
