// What a Job needs to outlive its ranks.

#include <csignal>
#include <thread>

#include "instep/bindings/bindings.hpp"
#include "instep/os/process.hpp"
#include "instep/rank/member.hpp"
#include "instep/step/shelf.hpp"

namespace instep::bindings {
namespace {

using journal::Offer;
using rank::Member;
using step::Shelf;

// The parts are the byte strings, and then the memory at each address.
void put(Shelf& shelf, step::Point point, std::uint64_t step_count, bool at_vote, const py::list& strings,
         const std::vector<std::uintptr_t>& addresses, const std::vector<std::size_t>& sizes) {
  std::vector<std::string_view> parts;
  parts.reserve(strings.size() + addresses.size());
  for (const py::handle string : strings) {
    parts.push_back(string.cast<std::string_view>());
  }
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a tensor's address
    parts.emplace_back(reinterpret_cast<const char*>(addresses[index]), sizes.at(index));
  }
  shelf.put(point, step_count, at_vote, parts);
}

py::object parts_of(const step::OwnRecord& record) {
  py::list parts;
  for (const std::string& part : record.parts) {
    parts.append(py::bytes(part));
  }
  return parts;
}

// For each rank: the parts of its record at the point, at the point before, and at the vote between them.
py::object read_shelves(const std::vector<int>& descriptors, std::uint64_t step_count) {
  std::vector<std::vector<step::OwnRecord>> ranks;
  std::ranges::transform(descriptors, std::back_inserter(ranks), Shelf::read);
  const auto recovery = step::plan_recovery(ranks, step_count);
  if (!recovery) {
    return py::none();
  }
  py::list all;
  for (const std::vector<step::OwnRecord>& records : ranks) {
    py::list three(py::make_tuple(py::none(), py::none(), py::none()));
    for (const step::OwnRecord& record : records) {
      if (!record.at_vote && record.point == recovery->point && record.step_count == step_count) {
        three[0] = parts_of(record);
      } else if (record.point + 1 == recovery->point && record.step_count + 1 == step_count) {
        three[record.at_vote ? 2 : 1] = parts_of(record);
      }
    }
    all.append(three);
  }
  return py::make_tuple(recovery->point, all);
}

// The thread has no Python state until it is needed, so the judge does not count it among those that may
// still make a call.
void on_verdict(Member& member, py::function action) {
  std::thread([&member, held = action.release(), known = member.ended_world()]() mutable {
    os::become_background_thread();
    while (true) {
      known = member.await_verdict(known);
      Member::unless_exiting([&] {
        const py::gil_scoped_acquire locked;
        try {
          held();
        } catch (py::error_already_set& error) {
          error.discard_as_unraisable("instep's hand-over");
        }
      });
    }
  }).detach();
}

std::pair<journal::Reach, int> open_job(Member& member, std::string name, std::string advice) {
  auto [reached, copy] = member.open_job({std::move(name), std::move(advice)});
  return {reached, copy.release()};
}

void deposit(Member& member, std::string name, std::string path, journal::Reach reach, int memory) {
  member.deposit({std::move(name), std::move(path), reach}, memory);
}

Offer::Answer offer(Member& member, Offer::Stage stage, journal::Reach reach) {
  return member.offer({stage, reach});
}

}  // namespace

void bind_recovery(py::module_& module) {
  py::enum_<Offer::Stage>(module, "OfferStage")
      .value("INTERRUPTED", Offer::Stage::interrupted)
      .value("AT_REST", Offer::Stage::at_rest)
      .value("UNABLE", Offer::Stage::unable)
      .value("GIVEN", Offer::Stage::given);
  py::enum_<Offer::Answer>(module, "OfferAnswer")
      .value("WAIT", Offer::Answer::wait)
      .value("GIVE", Offer::Answer::give)
      .value("DONE", Offer::Answer::done);
  module.attr("FIRST_REACH") = journal::kFirstReach;
  py::class_<Shelf>(module, "Shelf")
      .def(py::init<>())
      .def_property_readonly("descriptor", &Shelf::descriptor)
      .def("put", put);
  module.def("read_shelves", read_shelves)
      .def("join_circle", &Member::join_circle, WithoutGil())
      .def("open_job", open_job, WithoutGil())
      .def("deposit", deposit, WithoutGil())
      .def("offer", offer, WithoutGil())
      .def("show_reach", &Member::show_reach)
      .def("on_verdict", on_verdict)
      // Python lets only its main thread do this.
      .def("die_on_sigterm", [] { (void)std::signal(SIGTERM, SIG_DFL); });
}

}  // namespace instep::bindings
