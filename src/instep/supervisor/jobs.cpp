#include "instep/supervisor/jobs.hpp"

#include <csignal>

#include "instep/os/process.hpp"
#include "instep/supervisor/world.hpp"

namespace instep::supervisor {
namespace {

constexpr std::chrono::seconds kLeastStepTimeout{60};
constexpr int kStepsInTimeout = 20;

}  // namespace

Circle Jobs::join(const std::shared_ptr<Process>& process, const journal::JoinCircle& request) {
  const auto world = request.in_group ? process->world.lock() : nullptr;
  Circle circle = process->circle;
  if (world) {
    const auto [known, is_new] = worlds_.try_emplace(world->id, last_circle_ + 1);
    last_circle_ += is_new ? 1 : 0;
    circle = known->second;
  } else if (process->launched_as) {
    circle = -1 - *process->launched_as;
  } else if (circle == 0) {
    circle = ++last_circle_;
  }
  if (const auto left = circles_.find(process->circle); left != circles_.end()) {
    left->second.hand_over.remove(process->facts.pid);
    std::erase(left->second.processes, process);
  }
  process->circle = circle;
  Holders& holders =
      circles_.try_emplace(circle, Holders{step::HandOver(vault_.course_of(circle).sealed)}).first->second;
  holders.hand_over.add(process->facts.pid);
  holders.processes.push_back(process);
  return circle;
}

std::pair<journal::Reach, int> Jobs::open(const Process& process, const journal::OpenJob& request) {
  Holders& holders = circles_.at(process.circle);
  holders.advice = vault_.advice = request.advice;
  holders.has_donors = !request.name.empty();  // a Job that can have no copy needs no name for it
  const Vault::Copy* copy = vault_.find(process.circle, request.name);
  return {vault_.course_of(process.circle).reached_last, copy == nullptr ? -1 : copy->memory.get()};
}

void Jobs::deposit(const Process& process, journal::Deposit& request, os::Descriptor memory) {
  step::HandOver& hand_over = circles_.at(process.circle).hand_over;
  const bool only_drops = !memory && request.reach == 0;
  if (hand_over.is_overtaken(process.facts.pid) || (only_drops && !hand_over.unseal())) {
    return;
  }
  vault_.deposit(process.circle, request.name, std::move(request.path), std::move(memory));
  hand_over.seal(request.reach);
  vault_.course_of(process.circle).sealed = hand_over.sealed();
}

journal::Offer::Answer Jobs::offer(const Process& process, const journal::Offer& request, os::Time now) {
  const auto holders = circles_.find(process.circle);
  return holders == circles_.end() ? journal::Offer::Answer::done
                                   : holders->second.hand_over.offer(process.facts.pid, request, now);
}

void Jobs::tend(os::Time now) {
  for (auto& [circle, holders] : circles_) {
    Vault::Course& course = vault_.course_of(circle);
    const journal::Reach before = course.reached;
    const bool busy = holders.hand_over.busy(now);
    std::erase_if(holders.processes,
                  [&, &hand_over = holders.hand_over](const std::shared_ptr<Process>& process) {
                    course.reached = std::max(course.reached, process->reached);
                    if (process->facts.ending) {
                      hand_over.remove(process->facts.pid);
                    } else if (busy && hand_over.has(process->facts.pid)) {
                      os::send_signal(process->facts.pid, process->handle,
                                      SIGCONT);  // a stopped rank may be the only donor
                    }
                    return process->facts.ending.has_value();
                  });
    if (course.reached != before) {
      if (const auto last = std::exchange(holders.stepped_at, now)) {
        holders.slowest_step = std::max(holders.slowest_step.value_or(os::Duration{}), now - *last);
      }
    }
  }
}

std::optional<Circle> Jobs::circle_of(Processes processes) const {
  const auto holder =
      std::ranges::find_if(processes, [](const auto& process) { return process && process->circle != 0; });
  return holder == processes.end() ? std::nullopt : std::optional((*holder)->circle);
}

bool Jobs::begin_hand_over(Processes processes, bool stalled, os::Time now) {
  const auto circle = circle_of(processes);
  if (circle) {
    circles_.at(*circle).hand_over.begin(now);
    Vault::Course& course = vault_.course_of(*circle);
    course.stalled_at = stalled ? course.reached : course.stalled_at;
  }
  return circle.has_value();
}

bool Jobs::hand_over_is_busy(os::Time now) const {
  return std::ranges::any_of(circles_,
                             [&](const auto& holders) { return holders.second.hand_over.busy(now); });
}

std::optional<os::Duration> Jobs::step_timeout(Processes processes) const {
  const auto circle = circle_of(processes);
  const auto slowest =
      circle && circles_.at(*circle).has_donors ? circles_.at(*circle).slowest_step : std::nullopt;
  // A step that has stalled before may only be slow.
  if (!slowest || vault_.course_of(*circle).stalled_at == vault_.course_of(*circle).reached) {
    return std::nullopt;
  }
  return std::max<os::Duration>(kLeastStepTimeout, kStepsInTimeout * *slowest);
}

std::string Jobs::advice(Processes processes) const {
  const auto circle = circle_of(processes);
  if (!circle) {
    return vault_.has_copy() ? vault_.advice : "";
  }
  const Holders& holders = circles_.at(*circle);
  if (!holders.has_donors) {
    vault_.advised = false;  // it speaks only of what is on disk, so there is no promise to take back
    return holders.advice;
  }
  const Vault::Course& course = vault_.course_of(*circle);
  const bool has_donor = !holders.hand_over.empty() || holders.hand_over.sealed() >= course.reached;
  vault_.advised = (course.reached > journal::kFirstReach && has_donor) || vault_.has_copy();
  return vault_.advised ? holders.advice : "";
}

}  // namespace instep::supervisor
