// The error that a call raises when the fault is another rank's.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

namespace instep::guard {

[[noreturn]] inline void throw_echo(const std::string& text) { C10_THROW_ERROR(DistBackendError, text); }

inline std::exception_ptr make_echo(const std::string& text) {
  try {
    throw_echo(text);
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace instep::guard
