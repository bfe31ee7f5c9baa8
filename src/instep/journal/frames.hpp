// Reads Python stacks from memory, without the GIL and without the interpreter's help. So it works on a
// process that is stopped, has crashed or never releases the GIL.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "instep/journal/python_layout.h"
#include "instep/os/procfs.hpp"

namespace instep::journal {

using Address = std::uint64_t;

struct Frame {
  std::string file;
  std::string function;
  int line = 0;
};

// Whose code a frame runs. The later, the more its line tells the user.
enum class Owner : std::uint8_t { torch_or_python, framework, package, user };

// Whether a compiled graph runs inside this frame. torch.compile has then rewritten the frame that called it,
// which shows only its function's first line.
bool enters_graph(const Frame& frame);
// How much a frame's line tells, given whether the frame that it called `enters_graph`.
inline Owner weigh(Owner owner, bool rewritten) {
  return rewritten ? std::min(owner, Owner::package) : owner;
}

// What one process tells about its interpreter.
struct Interpreter {
  InstepPythonLayout layout{};
  std::vector<std::string> library_folders;  // a folder ends with a slash, and anything else is one file

  [[nodiscard]] Owner owner_of(const std::string& file) const;
  [[nodiscard]] bool is_users(const std::string& file) const { return owner_of(file) == Owner::user; }
  // The innermost frame of the user's own code. An installed program has none, and gets the innermost
  // of the next best owner. Null for a stack of only torch and the standard library.
  [[nodiscard]] const Frame* users_frame(const std::vector<Frame>& stack) const;
};

class FrameReader {
 public:
  // For the calling thread's own stack, which holds still and can be read directly.
  static constexpr pid_t kOwnThread = 0;
  static constexpr int kMaxDepth = 256;

  // One frame, as it lies in memory. Together the fields say which instruction of which function it is at.
  struct Position {
    Address code = 0;
    Address instruction = 0;
    Address file = 0;
    Address name = 0;
    bool operator==(const Position&) const = default;
  };
  struct Thread {
    Address state;
    pid_t id;
  };

  FrameReader(const InstepPythonLayout& layout, pid_t pid) : layout_(layout), pid_(pid) {}

  // Empty if the process cannot be read.
  [[nodiscard]] std::vector<Thread> threads() const;
  // The innermost frame is first.
  [[nodiscard]] std::vector<Frame> stack(Address thread) const;
  [[nodiscard]] Frame resolve(const Position& position) const;

  // Calls `visit(position)` from the innermost frame outwards, until it returns false.
  template <typename Visit>
  void walk(Address thread, Visit visit) const {
    auto frame = read<Address>(thread, layout_.thread_frame);
    if (layout_.holder_frame >= 0) {
      frame = read<Address>(frame, layout_.holder_frame);
    }
    for (int depth = 0; frame != 0 && depth < kMaxDepth; ++depth) {
      if (read<std::uint8_t>(frame, layout_.frame_owner) < kOwnedByInterpreter) {
        const Address code = read<Address>(frame, layout_.frame_code) & ~kTagBits;
        if (!visit(Position{code, read<Address>(frame, layout_.frame_instruction),
                            read<Address>(code, layout_.code_file),
                            read<Address>(code, layout_.code_name)})) {
          return;
        }
      }
      frame = read<Address>(frame, layout_.frame_previous);
    }
  }

 private:
  // From this owner up, a frame only marks an entry from C.
  static constexpr std::uint8_t kOwnedByInterpreter = 3;
  static constexpr Address kTagBits = 3;

  bool read_into(Address address, std::span<std::byte> out) const {
    if (pid_ != kOwnThread) {
      return os::read_memory(pid_, address, out);
    }
    std::memcpy(out.data(), reinterpret_cast<const void*>(address), out.size());  // NOLINT(*-no-int-to-ptr)
    return true;
  }

  // Zero where it cannot be read, which ends every walk.
  template <typename T>
  [[nodiscard]] T read(Address object, std::uint32_t offset) const {
    T value{};
    return object != 0 && read_into(object + offset, std::as_writable_bytes(std::span(&value, 1))) ? value
                                                                                                   : T{};
  }

  [[nodiscard]] std::string read_bytes(Address address, std::size_t size) const;
  [[nodiscard]] std::string read_text(Address text) const;

  const InstepPythonLayout& layout_;
  pid_t pid_;
};

// The line of the instruction numbered `instruction`, from a code object's table of locations.
int line_in_table(std::string_view table, int first_line, std::int64_t instruction);

}  // namespace instep::journal
