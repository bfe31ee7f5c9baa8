#include "instep/journal/frames.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

namespace instep::journal {
namespace {

constexpr std::size_t kMaxThreads = 1024;
constexpr std::size_t kMaxTextLength = 4096;
constexpr std::size_t kMaxTableBytes = std::size_t{4} << 20U;

// Installed packages that run the user's loop, or wrap what it calls.
constexpr auto kFrameworks =
    std::to_array<std::string_view>({"accelerate", "lightning", "lightning_fabric", "lightning_utilities",
                                     "pytorch_lightning", "torchmetrics", "transformers"});

// The first part of the path below the folder of installed packages, if the file is in one.
std::optional<std::string_view> package_of(std::string_view file) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    if (const std::size_t at = file.rfind(folder); at != std::string_view::npos) {
      file.remove_prefix(at + folder.size());
      return file.substr(0, file.find('/'));
    }
  }
  return std::nullopt;
}

// Inductor's cache may be anywhere, but its modules are all named like "ab/cab<49 more of a hash>.py".
bool is_inductors(std::string_view file) {
  constexpr std::size_t kNameLength = 55;
  const std::string_view name = file.substr(file.rfind('/') + 1);
  return file.find("/torchinductor_") != std::string_view::npos ||
         (name.size() == kNameLength && name.starts_with('c') &&
          file.ends_with(std::string(name.substr(1, 2)).append("/").append(name)));
}

// As os.fsencode does it, so that a name that was not UTF-8 gets its bytes back.
void append_encoded(std::string& out, std::uint32_t point) {
  if (point < 0x80 || (point >= 0xDC80 && point <= 0xDCFF)) {
    out += static_cast<char>(point & 0xFFU);
    return;
  }
  const unsigned more = 1U + static_cast<unsigned>(point >= 0x800) + static_cast<unsigned>(point >= 0x10000);
  out += static_cast<char>((0xFF80U >> more) | (point >> (6 * more)));
  for (unsigned left = more; left-- > 0;) {
    out += static_cast<char>(0x80U | ((point >> (6 * left)) & 0x3FU));
  }
}

// Six bits a byte, lowest first; the lowest bit of the result is its sign.
int signed_number_at(std::string_view table, std::size_t at) {
  unsigned value = 0;
  for (unsigned shift = 0; at < table.size() && shift < 30; shift += 6) {
    const auto byte = static_cast<unsigned char>(table[at++]);
    value |= (byte & 0x3FU) << shift;
    if ((byte & 0x40U) == 0) {
      break;
    }
  }
  const auto size = static_cast<int>(value >> 1U);
  return (value & 1U) != 0 ? -size : size;
}

}  // namespace

// Only an entry's first byte has its top bit set. It holds the entry's form and how many instructions it
// covers.
int line_in_table(std::string_view table, int first_line, std::int64_t instruction) {
  std::int64_t line = first_line;
  for (std::size_t at = 0; at < table.size() && instruction >= 0; ++at) {
    const auto byte = static_cast<unsigned char>(table[at]);
    if ((byte & 0x80U) != 0) {
      const auto form = static_cast<int>((byte >> 3U) & 0xFU);
      if (form == 13 || form == 14) {
        line += signed_number_at(table, at + 1);
      } else if (form == 11 || form == 12) {
        line += form - 10;
      }
      instruction -= (byte & 7U) + 1;
    }
  }
  return static_cast<int>(line);
}

bool enters_graph(const Frame& frame) {
  return frame.function == "_fn" && frame.file.ends_with("torch/_dynamo/eval_frame.py");
}

Owner Interpreter::owner_of(const std::string& file) const {
  if (const auto package = package_of(file)) {
    if (package == "torch" || package == "instep") {
      return Owner::torch_or_python;
    }
    return std::ranges::count(kFrameworks, *package) != 0 ? Owner::framework : Owner::package;
  }
  // Generated and frozen code has names like "<frozen runpy>"; that of `python -c` is the user's.
  const bool generated = file.starts_with('<') && file != "<string>" && file != "<stdin>";
  const bool listed = std::ranges::any_of(library_folders, [&](const std::string& library) {
    return library.ends_with('/') ? file.starts_with(library) : file == library;
  });
  return file.empty() || generated || listed || is_inductors(file) ? Owner::torch_or_python : Owner::user;
}

const Frame* Interpreter::users_frame(const std::vector<Frame>& stack) const {
  const Frame* found = nullptr;
  Owner best = Owner::torch_or_python;
  bool rewritten = false;
  for (const Frame& frame : stack) {
    const Owner owner = weigh(owner_of(frame.file), std::exchange(rewritten, enters_graph(frame)));
    if (owner > best) {
      best = owner;
      found = &frame;
    }
  }
  return found;
}

std::vector<FrameReader::Thread> FrameReader::threads() const {
  std::vector<Thread> found;
  for (auto state = read<Address>(layout_.first_thread, 0); state != 0 && found.size() < kMaxThreads;
       state = read<Address>(state, layout_.thread_next)) {
    found.push_back({state, static_cast<pid_t>(read<std::uint64_t>(state, layout_.thread_native_id))});
  }
  return found;
}

std::vector<Frame> FrameReader::stack(Address thread) const {
  std::vector<Frame> frames;
  walk(thread, [&](const Position& position) {
    frames.push_back(resolve(position));
    return true;
  });
  return frames;
}

Frame FrameReader::resolve(const Position& position) const {
  const auto table = read<Address>(position.code, layout_.code_line_table);
  const std::size_t size = std::min(read<std::size_t>(table, layout_.bytes_size), kMaxTableBytes);
  const auto offset =
      static_cast<std::int64_t>(position.instruction - position.code - layout_.code_instructions);
  return {.file = read_text(position.file),
          .function = read_text(position.name),
          .line = line_in_table(read_bytes(table + layout_.bytes_data, size),
                                read<int>(position.code, layout_.code_first_line), offset / 2)};
}

std::string FrameReader::read_bytes(Address address, std::size_t size) const {
  std::string bytes(size, '\0');
  return size != 0 && read_into(address, std::as_writable_bytes(std::span(bytes))) ? bytes : "";
}

std::string FrameReader::read_text(Address text) const {
  const auto state = read<std::uint8_t>(text, layout_.text_state);
  const std::size_t width = (state >> 2U) & 7U;
  const bool compact = (state & 0x20U) != 0;
  const bool ascii = (state & 0x40U) != 0;
  const std::size_t length = std::min(read<std::size_t>(text, layout_.text_length), kMaxTextLength);
  if (!compact || width == 0 || width > sizeof(std::uint32_t)) {
    return "";
  }
  if (ascii) {
    return read_bytes(text + layout_.text_ascii_data, length);
  }
  const std::string wide = read_bytes(text + layout_.text_wide_data, length * width);
  std::string encoded;
  for (std::size_t at = 0; at < wide.size(); at += width) {
    std::uint32_t point = 0;
    std::memcpy(&point, &wide[at], width);
    append_encoded(encoded, point);
  }
  return encoded;
}

}  // namespace instep::journal
