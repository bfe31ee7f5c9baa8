// How a call tells torch that it failed. An echo is the error for a fault that is another rank's.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

#include "instep/guard/torch_versions.hpp"

namespace instep::guard {

[[noreturn]] inline void throw_echo(const std::string& text) { C10_THROW_ERROR(DistBackendError, text); }

inline std::exception_ptr make_echo(const std::string& text) {
  try {
    throw_echo(text);
  } catch (...) {
    return std::current_exception();
  }
}

// What `Work::getFutureResult` gives: it holds how the call ended, and never an error.
inline FuturePtr outcome_of(c10::ivalue::Future& call) {
  return call.then(
      [](c10::ivalue::Future& done) {
        const bool timed_out =
            done.hasError() && done.tryRetrieveErrorMessage().find("timeout") != std::string::npos;
        const auto failure = timed_out ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
        return c10::IValue(static_cast<std::int64_t>(done.hasError() ? failure : c10d::WorkResult::SUCCESS));
      },
      c10::IntType::get());
}

}  // namespace instep::guard
