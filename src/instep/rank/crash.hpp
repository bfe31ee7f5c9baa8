// Holds a crashing process for a moment, so that the supervisor can read where it was.
#pragma once

#include "instep/journal/journal.hpp"

namespace instep::rank {

// Afterwards the signal takes the course that it would have taken. Null turns the reports off.
void report_crashes_to(journal::Writer* writer);

}  // namespace instep::rank
