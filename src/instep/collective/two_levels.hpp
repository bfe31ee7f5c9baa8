// An all_reduce across hosts, as steps on one host's transport. Some of them wait for the bridge.
//
// The hosts' first ranks always begin with a greeting of a fixed size. It holds their call, so hosts that
// disagree change no data, and small data travels inside it. Larger data goes in chunks: each rank
// reduces its host's slice of a chunk, takes it over the bridge, and shares the result. Meanwhile the host
// works on other chunks.
#pragma once

#include <memory>

#include "instep/collective/reductions.hpp"
#include "instep/collective/transport.hpp"

namespace instep::collective {

class TwoLevels {
 public:
  // In place, on a transport that has a bridge. `op` is not an average, since a host has only a part of the
  // sum.
  TwoLevels(const Transport& transport, const journal::Call& call, Output data, journal::DType dtype,
            journal::ReduceOp op);
  TwoLevels(const TwoLevels&) = delete;
  TwoLevels& operator=(const TwoLevels&) = delete;
  ~TwoLevels();

  // For the call's request.
  [[nodiscard]] std::span<Algorithm* const> steps() const { return step_list_; }

  // Must follow a failure of the request. It tells the other hosts, and waits until the bridge has let go of
  // the data. Returns the bridge's error, if that was the failure.
  std::string abandon();

 private:
  class Step;
  struct Crossing;

  void plan_greeting(Output small);
  void plan_chunks();
  template <typename Local, typename... Arguments>
  Step& add_step(Arguments&&... arguments);

  void greet(Crossing& crossing);
  [[nodiscard]] bool greetings_agree(const Crossing& crossing) const;
  void carry(Crossing& crossing, Output slice);
  Bridge::Done begin(Crossing& crossing);
  Readiness arrival_of(const Crossing& crossing);
  void fold_gathered(Crossing& crossing, std::size_t offset, Output result) const;

  Bridge& bridge_;
  Place place_;
  std::function<void()> wake_;
  std::uint64_t fingerprint_;
  Output data_;
  journal::DType dtype_;
  journal::ReduceOp op_;
  Reducer reducer_;
  std::vector<std::byte> greeting_;
  std::vector<std::shared_ptr<Crossing>> crossings_;
  std::vector<std::unique_ptr<Step>> steps_;
  std::vector<Algorithm*> step_list_;
  std::function<void()> departure_;  // while planning: what the next step begins with
  std::string error_;
};

}  // namespace instep::collective
