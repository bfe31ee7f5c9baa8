// Mirrors a rank's page on the boards of the other hosts. It does no I/O: its caller carries the news, in
// order.
//
// A step that goes well makes one piece of news, the vote. Calls are told as they are announced only once the
// step is in doubt.
#pragma once

#include <optional>
#include <string>

#include "instep/step/board.hpp"

namespace instep::step {

struct News {
  std::string bytes;
  bool alarming = false;  // the other ranks of this host may now have news too
};

class Herald {
 public:
  Herald(Board board, Rank rank) : board_(board), rank_(rank) {}

  // Before the rank's page begins the step.
  void begin(Number step);
  // What the other hosts must hear now, if anything. With `asks`, this rank waits for the others' calls, and
  // from now on all tell theirs.
  [[nodiscard]] std::optional<News> news(bool asks = false);

 private:
  Board board_;
  Rank rank_;
  Number step_ = 0;
  // What has been told.
  std::size_t log_bytes_ = 0;
  std::uint8_t flags_ = 0;
  Stance stance_;
};

// Returns whether the news is alarming.
bool take_in(Board board, Rank rank, std::string_view news);

}  // namespace instep::step
