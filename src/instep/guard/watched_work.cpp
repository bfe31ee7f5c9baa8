#include "instep/guard/watched_work.hpp"

#include "instep/guard/errors.hpp"

namespace instep::guard {

std::exception_ptr WatchedCall::failed(std::exception_ptr error, bool own_limit) const {
  std::string text;
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& known) {
    text = known.msg();
  } catch (const std::exception& other) {
    text = other.what();
  }
  if (group->ended_by_verdict()) {
    return make_echo(group->explain(call, {.cause = {collective::Reason::verdict}}));
  }
  const bool timed_out =
      text.find("Timed out") != std::string::npos || text.find("timed out") != std::string::npos;
  if (timed_out && (!own_limit || call.point_to_point())) {
    group->record({.kind = journal::Record::Kind::timed_out, .subject = serial});
  }
  if (group->route == journal::Route::stock) {
    return error;
  }
  return make_echo(rank::kEchoPrefix + std::string(name_of(call.op)) + " failed: " + text);
}

bool WatchedWork::wait(std::chrono::milliseconds limit) {
  using Kind = journal::Record::Kind;
  const rank::Group& group = *watched_.group;
  bool finished = false;
  try {
    rank::Waiting waiting(group, watched_.serial, limit == kNoTimeout ? watched_.patience : limit);
    if (!inner_->isCompleted()) {
      waiting.before_sleep();
    }
    finished = inner_->wait(limit);
    if (watched_.call.root == journal::kAnyRank) {
      group.record(
          {.kind = Kind::received, .call = {.root = inner_->sourceRank()}, .subject = watched_.serial});
    }
    if (c10d::allow_inflight_collective_as_graph_input()) {
      Work::synchronize();
    }
  } catch (const std::exception&) {
    const std::exception_ptr error = watched_.failed(std::current_exception(), limit != kNoTimeout);
    group.record({.kind = Kind::wait_failed, .site = group.sites.here().site, .subject = watched_.serial});
    std::rethrow_exception(error);
  }
  watched_.part.throw_if_drained();
  return finished;
}

FuturePtr WatchedWork::getFuture() {
  FuturePtr inner = inner_->getFuture();
  watched_.group->record({.kind = journal::Record::Kind::future_taken, .subject = watched_.serial});
  if (watched_.group->route == journal::Route::stock || !inner->devices().empty()) {
    return inner;
  }
  FuturePtr outer = inner->createInstance(inner->elementType());
  inner->addCallback([outer, watched = watched_](c10::ivalue::Future& done) {
    const auto error =
        done.hasError() ? watched.failed(done.exception_ptr()) : watched.part.echo_if_drained();
    error ? outer->setError(error) : outer->markCompleted(done.value());
  });
  return outer;
}

}  // namespace instep::guard
