// A host's side of the journal exchange, for one world. Its ledger has only the calls of its own ranks.
#pragma once

#include <span>

#include "instep/cluster/testimony.hpp"

namespace instep::cluster {

// `facts` has an entry for each of the ranks `here`; it is null where no process is known.
WorldReport answer(const WorldProbe& probe, judge::Ledger& ledger, Span here,
                   std::span<const judge::RankFacts* const> facts, Time now);

// The details alone.
Testimony testify(const judge::Ledger& ledger, Span here, std::span<const judge::RankFacts* const> facts);

}  // namespace instep::cluster
