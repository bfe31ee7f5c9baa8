// Where one CPython build keeps its threads and frames. This is C, as CPython's internal headers are.
#pragma once

#include <stdint.h>  // NOLINT(modernize-deprecated-headers)

struct InstepPythonLayout {
  uint64_t first_thread;  // the address of the pointer to it

  // The rest are offsets in bytes.
  uint32_t thread_next;
  uint32_t thread_native_id;
  uint32_t thread_frame;
  int32_t holder_frame;  // before 3.13 `thread_frame` leads to a holder of the frame; -1 since

  uint32_t frame_previous;
  uint32_t frame_code;
  uint32_t frame_instruction;
  uint32_t frame_owner;

  uint32_t code_file;
  uint32_t code_name;
  uint32_t code_first_line;
  uint32_t code_line_table;
  uint32_t code_instructions;

  uint32_t bytes_size;
  uint32_t bytes_data;
  uint32_t text_length;
  uint32_t text_state;
  uint32_t text_ascii_data;
  uint32_t text_wide_data;
  uint32_t unused;
};
