// Compiles a region of one file for an instruction set that the rest of the program may not assume.
//
// The linker keeps one copy of each inline function, and could keep one that this processor cannot run.
// So all that a region defines is in an unnamed namespace, and every outside header that lanes.hpp,
// formats.hpp, operations.hpp and fold.hpp need is read here, before the region opens.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "instep/collective/kernels/table.hpp"

#define INSTEP_PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
#define INSTEP_TARGET_BEGIN(features) \
  INSTEP_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define INSTEP_TARGET_END INSTEP_PRAGMA(clang attribute pop)
#else
#define INSTEP_TARGET_BEGIN(features) INSTEP_PRAGMA(GCC push_options) INSTEP_PRAGMA(GCC target(features))
#define INSTEP_TARGET_END INSTEP_PRAGMA(GCC pop_options)
#endif
