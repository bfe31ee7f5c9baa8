// The supervisor's side of the module.

#include "instep/supervisor/supervisor.hpp"

#include "instep/bindings/bindings.hpp"
#include "instep/supervisor/warm_parent.hpp"

namespace instep::bindings {
namespace {

using namespace pybind11::literals;
using Strings = std::vector<std::string>;
using supervisor::Event;
using supervisor::Keeper;
using supervisor::Supervisor;
using supervisor::WarmParent;

py::list threads_of(const std::vector<judge::ThreadFacts>& threads) {
  py::list all;
  for (const judge::ThreadFacts& thread : threads) {
    py::list frames;
    for (const journal::Frame& frame : thread.stack) {
      frames.append(py::dict("file"_a = decoded(frame.file), "line"_a = frame.line,
                             "function"_a = decoded(frame.function)));
    }
    all.append(py::dict("id"_a = thread.id, "frames"_a = frames));
  }
  return all;
}

py::list details_of(const Event& event) {
  py::list all;
  std::map<judge::Rank, std::string> hosts;
  for (const judge::RankLine& line : event.about.ranks) {
    hosts[line.rank] = line.host;
  }
  for (const supervisor::RankDetail& rank : event.details) {
    const py::dict detail("rank"_a = rank.rank, "pid"_a = rank.pid, "traceback"_a = decoded(rank.traceback),
                          "threads"_a = threads_of(rank.threads), "children"_a = threads_of(rank.children));
    if (!hosts[rank.rank].empty()) {
      detail["host"] = decoded(hosts[rank.rank]);
    }
    all.append(detail);
  }
  return all;
}

py::dict verdict_of(const Event& event) {
  const judge::Verdict& verdict = event.about;
  py::list ranks;
  for (const judge::RankLine& line : verdict.ranks) {
    const bool known = !line.file.empty();
    const py::dict rank("rank"_a = line.rank, "doing"_a = decoded(line.doing),
                        "file"_a = known ? py::object(decoded(line.file)) : py::none(),
                        "line"_a = known ? py::object(py::int_(line.line)) : py::none());
    if (!line.host.empty()) {
      rank["host"] = decoded(line.host);
    }
    ranks.append(rank);
  }
  return py::dict("kind"_a = name_of(verdict.kind), "culprits"_a = verdict.culprits,
                  "summary"_a = decoded(verdict.summary), "hint"_a = decoded(verdict.hint),
                  "ranks"_a = ranks);
}

py::bytes format(const Event& event, const py::function& source, const std::string& footer) {
  const auto lookup = [&](const std::string& file, int line) {
    return source(decoded(file), line).cast<std::pair<std::string, std::string>>();
  };
  return judge::format(event.about, lookup, footer);
}

bool fork_for(pid_t subreaper) {
  PyOS_BeforeFork();
  try {
    if (os::fork_for(subreaper)) {
      PyOS_AfterFork_Child();
      return true;
    }
  } catch (const std::system_error&) {
    PyOS_AfterFork_Parent();
    throw;
  }
  PyOS_AfterFork_Parent();
  return false;
}

void bind_processes(py::module_& module) {
  py::class_<Keeper>(module, "Keeper")
      .def(py::init<std::vector<int>>())
      .def("keep", &Keeper::keep, WithoutGil())
      .def("become_supervisor", &Keeper::become_supervisor)
      .def("descriptors", &Keeper::descriptors)
      .def("take_signals",
           [](Keeper& keeper) {
             std::vector<int> numbers;
             std::ranges::transform(keeper.take_signals(), std::back_inserter(numbers),
                                    &supervisor::Signal::number);
             return numbers;
           })
      .def_property_readonly("gone", &Keeper::gone);
  py::class_<WarmParent, std::shared_ptr<WarmParent>>(module, "WarmParent")
      .def(py::init<os::Program>())
      .def("start", &WarmParent::start)
      .def_property_readonly("ended", &WarmParent::ended);
  module.def("fork_for", fork_for);
}

// Each is a descriptor, which the caller closes, and a path.
py::list take_copies(Supervisor& supervisor) {
  py::list all;
  for (supervisor::Vault::Copy& copy : supervisor.take_copies()) {
    all.append(py::make_tuple(copy.memory.release(), decoded(copy.path)));
  }
  return all;
}

// The link's last word is the store's port.
supervisor::Hosts make_hosts(std::string name, std::optional<int> node_rank, int min_hosts, int max_hosts,
                             bool coordinates, const os::Program& link, std::string address,
                             py::function sign, cluster::Terms terms, std::string run_id,
                             os::Duration join_timeout, os::Duration last_call,
                             std::optional<os::Duration> host_timeout) {
  const auto with_gil = [signer = std::make_shared<py::function>(std::move(sign))](std::string_view bytes) {
    const py::gil_scoped_acquire gil;
    return (*signer)(py::bytes(bytes)).cast<std::string>();
  };
  return {{std::move(name), node_rank, min_hosts, max_hosts, coordinates, std::move(address), with_gil,
           std::move(terms), std::move(run_id), join_timeout, last_call, host_timeout},
          link,
          std::stoi(link.argv.back())};
}

void bind_settings(py::module_& module) {
  using supervisor::Settings;
  py::class_<supervisor::OutputRoute>(module, "OutputRoute")
      .def(py::init<bool, std::string, std::string, std::string, Strings, std::string>(), "console"_a,
           "prefix"_a, "log_file"_a, "filtered_file"_a, "filters"_a, "aftermath_file"_a);
  py::class_<supervisor::Command>(module, "Command")
      .def(py::init<Strings, Strings, supervisor::OutputRoute, supervisor::OutputRoute>());
  py::class_<os::Program>(module, "Program").def(py::init([](Strings argv, Strings environment, int in) {
    return os::Program{
        .argv = std::move(argv), .environment = std::move(environment), .in = in, .own_session = true};
  }));
  py::class_<judge::Policy>(module, "Policy")
      .def(py::init<os::Duration, std::optional<os::Duration>>(), "stall_notice"_a, "stall_timeout"_a);
  py::class_<supervisor::Hosts>(module, "Cluster")
      .def(py::init(&make_hosts), "name"_a, "node_rank"_a, "min_hosts"_a, "max_hosts"_a, "coordinates"_a,
           "link"_a, "address"_a, "sign"_a, "terms"_a, "run_id"_a, "join_timeout"_a, "last_call"_a,
           "host_timeout"_a);
  py::class_<Settings>(module, "Settings")
      .def(py::init<bool, std::vector<supervisor::Command>, std::optional<os::Program>, bool, bool,
                    judge::Policy, os::Duration, std::optional<int>, std::shared_ptr<WarmParent>,
                    std::optional<supervisor::Hosts>>(),
           "watch"_a, "commands"_a, "store"_a, "shared_memory"_a, "observe"_a, "policy"_a,
           "shutdown_timeout"_a, "max_restarts"_a, "warm_parent"_a, "cluster"_a = py::none());
}

}  // namespace

void bind_supervisor(py::module_& module) {
  bind_processes(module);
  bind_settings(module);
  py::enum_<Event::Kind>(module, "EventKind")
      .value("message", Event::Kind::message)
      .value("warning", Event::Kind::warning)
      .value("notice", Event::Kind::notice)
      .value("verdict", Event::Kind::verdict)
      .value("regrouped", Event::Kind::regrouped)
      .value("echo", Event::Kind::echo)
      .value("note", Event::Kind::note)
      .value("hosts_note", Event::Kind::hosts_note)
      .value("rank_ended", Event::Kind::rank_ended)
      .value("restarting", Event::Kind::restarting)
      .value("launched", Event::Kind::launched)
      .value("survey", Event::Kind::survey)
      .value("ended", Event::Kind::ended);
  py::class_<Event>(module, "Event")
      .def_readonly("kind", &Event::kind)
      .def_readonly("number", &Event::number)
      .def_readonly("name", &Event::name)
      .def_readonly("fields", &Event::fields)
      .def_readonly("dropped_before", &Event::dropped_before)
      .def_property_readonly("text", [](const Event& event) { return decoded(event.text); })
      .def_property_readonly("about", verdict_of)
      .def_property_readonly("details", details_of)
      .def("format", format);
  py::class_<Supervisor>(module, "Supervisor")
      .def(py::init<supervisor::Settings, Keeper&>(), py::keep_alive<1, 3>())
      .def("next_event", &Supervisor::next_event, WithoutGil())
      .def("say", &Supervisor::say)
      .def("alert", &Supervisor::alert)
      .def("settle_output", &Supervisor::settle_output, WithoutGil())
      .def("take_copies", take_copies)
      .def("dropped_bytes", &Supervisor::dropped_bytes)
      .def("finish", &Supervisor::finish, WithoutGil());
  module.def("printable",
             [](const std::string& text) { return decoded(judge::printable(text, text.size())); });
}

}  // namespace instep::bindings

PYBIND11_MODULE(_core, module) {
  instep::bindings::bind_job(module);
  instep::bindings::bind_loader(module);
  instep::bindings::bind_member(module);
  instep::bindings::bind_tensor_slots(module);
  instep::bindings::bind_recovery(module);
  instep::bindings::bind_source(module);
  instep::bindings::bind_supervisor(module);
  instep::bindings::bind_activity(module);
  instep::bindings::bind_naps(module);
}
