// Reads the layout of this CPython's frames from its own headers.

#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#include <stddef.h>

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interp_structs.h>
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#include <internal/pycore_interp.h>
#endif

#include "instep/journal/python_layout.h"

struct InstepPythonLayout instep_python_layout(void) {
#ifdef Py_GIL_DISABLED
  // Its strings and its code lie differently. With no first thread, no stack is read.
  return (struct InstepPythonLayout){0};
#else
  return (struct InstepPythonLayout) {
    .first_thread = (uint64_t)&PyInterpreterState_Get()->threads.head,
    .thread_next = offsetof(PyThreadState, next),
    .thread_native_id = offsetof(PyThreadState, native_thread_id),
#if PY_VERSION_HEX >= 0x030D0000
    .thread_frame = offsetof(PyThreadState, current_frame), .holder_frame = -1,
    .frame_code = offsetof(_PyInterpreterFrame, f_executable),
    .frame_instruction = offsetof(_PyInterpreterFrame, instr_ptr),
#else
    .thread_frame = offsetof(PyThreadState, cframe), .holder_frame = offsetof(_PyCFrame, current_frame),
    .frame_code = offsetof(_PyInterpreterFrame, f_code),
    .frame_instruction = offsetof(_PyInterpreterFrame, prev_instr),
#endif
    .frame_previous = offsetof(_PyInterpreterFrame, previous),
    .frame_owner = offsetof(_PyInterpreterFrame, owner), .code_file = offsetof(PyCodeObject, co_filename),
    .code_name = offsetof(PyCodeObject, co_name), .code_first_line = offsetof(PyCodeObject, co_firstlineno),
    .code_line_table = offsetof(PyCodeObject, co_linetable),
    .code_instructions = offsetof(PyCodeObject, co_code_adaptive),
    .bytes_size = offsetof(PyVarObject, ob_size), .bytes_data = offsetof(PyBytesObject, ob_sval),
    .text_length = offsetof(PyASCIIObject, length), .text_state = offsetof(PyASCIIObject, state),
    .text_ascii_data = sizeof(PyASCIIObject), .text_wide_data = sizeof(PyCompactUnicodeObject),
  };
#endif
}
