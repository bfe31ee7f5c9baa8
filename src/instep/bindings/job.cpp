// The Job's side of the module.

#include "instep/bindings/bindings.hpp"
#include "instep/rank/transaction.hpp"
#include "instep/step/skips.hpp"

namespace instep::bindings {
namespace {

using journal::Op;
using rank::Team;
using rank::Transaction;
using step::Plan;

py::list exchange(Team& team, Op op, std::string_view data) {
  std::vector<std::vector<std::byte>> all;
  {
    const py::gil_scoped_release unlocked;
    all = team.exchange(op, std::as_bytes(std::span(data)));
  }
  py::list list;
  for (const std::vector<std::byte>& bytes : all) {
    list.append(py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }
  return list;
}

py::list pass_to(Team& team, Op op, std::string_view data, const std::vector<int>& hosts) {
  std::vector<std::string> all;
  {
    const py::gil_scoped_release unlocked;
    all = team.pass(op, data, hosts);
  }
  py::list list;
  for (const std::string& bytes : all) {
    list.append(py::bytes(bytes));
  }
  return list;
}

// None is the usual case, and the quickest to convert.
std::optional<Plan> meet(Team& team, Op op, std::int64_t history, std::uint32_t batches, bool has_filler,
                         bool stops, std::uint8_t signal, bool can_pause) {
  Plan plan = team.meet(op, {static_cast<std::uint64_t>(history), batches, has_filler, stops, signal,
                             can_pause && team.pause_is_asked()});
  return plan.kind == Plan::Kind::even ? std::nullopt : std::optional(std::move(plan));
}

void bind_enums(py::module_& module) {
  using Fault = step::Settled::Fault;
  using Reaction = step::Skips::Reaction;
  py::enum_<Op>(module, "JobCall")
      .value("START", Op::job_start)
      .value("EPOCH", Op::job_epoch)
      .value("LOOP", Op::job_loop)
      .value("FIRST_BATCH", Op::job_first_batch)
      .value("BATCH", Op::job_batch)
      .value("FILLER", Op::job_filler)
      .value("SAVE", Op::job_save)
      .value("ONCE", Op::job_once)
      .value("EVALUATE", Op::job_evaluate)
      .value("METRICS", Op::job_metrics);
  py::enum_<Plan::Kind>(module, "PlanKind")
      .value("UNEVEN", Plan::Kind::uneven)
      .value("RAN_OUT", Plan::Kind::ran_out)
      .value("STOP", Plan::Kind::stop)
      .value("SIGNALLED", Plan::Kind::signalled)
      .value("PAUSED", Plan::Kind::paused)
      .value("DIVERGED", Plan::Kind::diverged);
  py::enum_<Fault>(module, "Fault")
      .value("NONE", Fault::none)
      .value("FAILED", Fault::failed)
      .value("FEWER_PASSES", Fault::fewer_passes)
      .value("FEWER_UPDATES", Fault::fewer_updates)
      .value("RETRACTED", Fault::retracted);
  py::enum_<Reaction>(module, "Reaction")
      .value("GO_ON", Reaction::go_on)
      .value("WARN", Reaction::warn)
      .value("GIVE_UP", Reaction::give_up);
}

}  // namespace

void bind_job(py::module_& module) {
  py::register_exception<rank::Refusal>(module, "Refused", PyExc_RuntimeError);
  py::register_exception_translator(
      [](std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
        try {
          std::rethrow_exception(error);
        } catch (const rank::Echo& echo) {
          py::set_error(py::module_::import("torch.distributed").attr("DistBackendError"), echo.what());
        }
      });
  bind_enums(module);
  module.def("set_alone", rank::set_alone);
  py::class_<Plan>(module, "Plan")
      .def_readonly("kind", &Plan::kind)
      .def_readonly("real", &Plan::real)
      .def_readonly("signal", &Plan::signal)
      .def_readonly("needs_loan", &Plan::needs_loan)
      .def_readonly("filler_length", &Plan::filler_length);
  py::class_<step::Skips>(module, "Skips")
      .def(py::init<std::uint64_t>())
      .def_readonly_static("WINDOW", &step::Skips::kWindow)
      .def("add", &step::Skips::add)
      .def_property_readonly("in_a_row", &step::Skips::in_a_row)
      .def_property_readonly("in_window", &step::Skips::in_window);
  py::class_<Team, std::shared_ptr<Team>>(module, "Team")
      .def(py::init<>())
      .def_property_readonly("rank", &Team::rank)
      .def_property_readonly("size", &Team::size)
      .def_property_readonly("ranks_per_host", &Team::ranks_per_host)
      .def_property_readonly("pause_is_asked", &Team::pause_is_asked)
      .def_property_readonly("messages",
                             [](const Team& team) { return team.courier() ? team.courier()->messages() : 0; })
      .def("exchange", exchange)
      .def("pass_to", pass_to)
      .def("all_object", &Team::all_object, WithoutGil())
      .def("throw_if_broken", &Team::throw_if_broken)
      .def("meet", meet, WithoutGil());
  py::class_<Transaction, std::shared_ptr<Transaction>>(module, "Transaction")
      .def(py::init<std::shared_ptr<Team>>())
      .def("begin", &Transaction::begin, WithoutGil())
      .def("look_ahead", &Transaction::look_ahead)
      .def("all_promise", &Transaction::all_promise)
      .def("agree", &Transaction::agree, WithoutGil())
      .def("lost", &Transaction::lost)
      .def("fail", &Transaction::fail, WithoutGil())
      .def("settle", &Transaction::settle, WithoutGil())
      .def("leave", &Transaction::leave);
}

}  // namespace instep::bindings
