// Follows one rank from survey to survey.
#pragma once

#include "instep/supervisor/process.hpp"
#include "instep/supervisor/survey.hpp"

namespace instep::supervisor {

class Track {
 public:
  explicit Track(std::shared_ptr<Process> process) : process_(std::move(process)) {}

  [[nodiscard]] const std::shared_ptr<Process>& process() const { return process_; }
  // Reads the meter, and adds the waits that it cannot see.
  void glance();
  // `now` is on the supervisor's clock.
  RankSurvey survey(os::Time now);
  // The steps since `take_lap`, without their lines.
  [[nodiscard]] const judge::Lap& lap() const { return stopwatch_.lap(); }
  judge::Lap take_lap();

 private:
  using Line = judge::Lap::Line;
  // How often it was found at each line. Older sightings fade.
  using Sightings = std::map<Line, double>;

  os::Duration unseen_wait(const journal::Activity& now);
  void measure(RankSurvey& survey) const;
  void describe(RankSurvey& survey, os::Time now) const;
  Line read_line();
  static Line take_favourite(Sightings& sightings);

  std::shared_ptr<Process> process_;
  journal::Activity glanced_{.at = process_->connected_at};
  journal::Activity surveyed_ = glanced_;
  std::uint64_t calls_ = 0;
  std::uint64_t messages_ = 0;
  os::Time called_at_{};  // when its last call was first seen
  os::Duration unseen_{};
  bool on_device_ = false;
  bool waits_unseen_ = false;

  judge::Stopwatch stopwatch_;
  os::Duration queued_{};
  Sightings computing_;
  Sightings loading_;

  journal::Address main_thread_ = 0;
  // By instruction. Reading a frame's names and line takes many system calls.
  std::map<journal::Address, std::pair<journal::FrameReader::Position, journal::Frame>> frames_;
};

}  // namespace instep::supervisor
