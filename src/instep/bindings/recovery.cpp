// What a Job needs to outlive its ranks.

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "instep/bindings/tensor_slots.hpp"
#include "instep/os/process.hpp"
#include "instep/rank/far_records.hpp"
#include "instep/rank/member.hpp"
#include "instep/step/shelf.hpp"

namespace instep::bindings {
namespace {

using journal::Offer;
using rank::Member;
using step::Shelf;

// Most of a record's bytes are the very objects that the last one had, and need no copying.
class PythonShelf {
 public:
  explicit PythonShelf(std::shared_ptr<rank::Team> team) {
    if (team->courier() != nullptr) {
      far_.emplace(std::move(team));
    }
  }

  [[nodiscard]] int descriptor() const { return shelf_.descriptor(); }
  [[nodiscard]] int far_descriptor() const { return far_ ? far_->descriptor() : -1; }

  void put(step::Point point, std::uint64_t step_count, bool at_vote, const py::tuple& strings,
           const ByteRuns& buffers, bool own_part_changed) {
    py::tuple& last = last_.at(Shelf::place_for(point, at_vote));
    std::uint64_t repeated = 0;
    parts_.clear();
    for (std::size_t index = 0; index < strings.size(); ++index) {
      parts_.push_back(py::bytes(strings[index]));
      if (index < std::min<std::size_t>(last.size(), 64) && strings[index].is(last[index])) {
        repeated |= std::uint64_t{1} << index;
      }
    }
    buffers.append_to(parts_);
    shelf_.put(point, step_count, at_vote, parts_, repeated);
    last = strings;
    if (far_) {
      far_->send(point, step_count, at_vote, parts_, own_part_changed);
    }
  }

 private:
  Shelf shelf_;
  std::optional<rank::FarRecords> far_;
  std::array<py::tuple, Shelf::kPlaces> last_;
  std::vector<std::string_view> parts_;
};

py::object parts_of(const step::OwnRecord& record) {
  py::list parts;
  for (const std::string& part : record.parts) {
    parts.append(py::bytes(part));
  }
  return parts;
}

// For each rank: the parts of its record at the point, at the point before, and at the vote between them.
// A shelf is a descriptor and, for a rank of another host, that host.
py::object read_shelves(const std::vector<std::pair<int, std::optional<int>>>& shelves,
                        std::uint64_t step_count) {
  std::vector<std::vector<step::OwnRecord>> ranks;
  ranks.reserve(shelves.size());
  for (const auto& [descriptor, host] : shelves) {
    ranks.push_back(host ? step::FarShelves::read(descriptor, *host) : Shelf::read(descriptor));
  }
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

// For memory that is about to be filled. One call is cheaper than a fault for each page, which is what
// remains on kernels before 5.14.
void make_resident(std::uintptr_t address, std::size_t bytes) {
  constexpr int kPopulateWrite = 23;
  const std::size_t into_page = address % static_cast<std::size_t>(getpagesize());
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a tensor's address
  madvise(reinterpret_cast<void*>(address - into_page), bytes + into_page, kPopulateWrite);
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
  py::class_<PythonShelf>(module, "Shelf")
      .def(py::init<std::shared_ptr<rank::Team>>())
      .def_property_readonly("far_descriptor", &PythonShelf::far_descriptor)
      .def_property_readonly("descriptor", &PythonShelf::descriptor)
      .def("put", &PythonShelf::put);
  module.def("read_shelves", read_shelves)
      .def("join_circle", &Member::join_circle, WithoutGil())
      .def("open_job", open_job, WithoutGil())
      .def("deposit", deposit, WithoutGil())
      .def("offer", offer, WithoutGil())
      .def("show_reach", &Member::show_reach)
      .def("on_verdict", on_verdict)
      .def("make_resident", make_resident, WithoutGil())
      // Python lets only its main thread do this.
      .def("die_on_sigterm", [] { (void)std::signal(SIGTERM, SIG_DFL); });
}

}  // namespace instep::bindings
