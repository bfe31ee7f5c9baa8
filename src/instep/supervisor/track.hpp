// Follows one rank from survey to survey.
#pragma once

#include "instep/supervisor/process.hpp"
#include "instep/supervisor/survey.hpp"

namespace instep::supervisor {

class Track {
 public:
  explicit Track(std::shared_ptr<Process> process) : process_(std::move(process)) {}

  [[nodiscard]] const std::shared_ptr<Process>& process() const { return process_; }
  // `now` is on the supervisor's clock.
  RankSurvey survey(os::Time now);
  // The surveys since `take_lap`, without their lines.
  [[nodiscard]] const judge::Lap& lap() const { return lap_; }
  judge::Lap take_lap();

 private:
  using Line = judge::Lap::Line;
  // How often it was found at each line. Older sightings fade.
  using Sightings = std::map<Line, double>;

  void measure(RankSurvey& survey) const;
  void describe(RankSurvey& survey, os::Time now) const;
  Line read_line();
  static Line take_favourite(Sightings& sightings);

  std::shared_ptr<Process> process_;
  std::optional<journal::Activity> last_;
  judge::Lap lap_;
  os::Duration queued_{};
  Sightings computing_;
  Sightings loading_;

  journal::Address main_thread_ = 0;
  // By instruction. Reading a frame's names and line takes many system calls.
  std::map<journal::Address, std::pair<journal::FrameReader::Position, journal::Frame>> frames_;
};

}  // namespace instep::supervisor
