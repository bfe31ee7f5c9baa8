// Answers the coordinator's probes from one attempt's worlds and processes.
#pragma once

#include "instep/supervisor/registry.hpp"

namespace instep::supervisor {

cluster::Report answer_probe(const cluster::Probe& probe, const Settings& settings, Registry& registry,
                             os::Time now);

}  // namespace instep::supervisor
