#include "instep/source/archive.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "instep/os/descriptor.hpp"

namespace instep::source {
namespace {

constexpr std::size_t kBlock = 512;
constexpr std::size_t kNameField = 100;
constexpr std::size_t kFlushSize = 256 << 10;
constexpr std::array<char, 8> kFormat{'i', 'n', 's', 't', 'e', 'p', '0', '1'};

struct Trailer {
  std::uint64_t entries;
  std::uint64_t path_bytes;
  std::array<char, 8> format;
};
static_assert(sizeof(Trailer) == 24 && sizeof(Archive::Entry) == 64);

template <typename T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// A file that has its name only once it is complete.
class Draft {
 public:
  explicit Draft(const std::string& path) : path_(path), draft_(path + ".XXXXXX") {
    file_ = os::Descriptor(os::checked(::mkostemp(draft_.data(), O_CLOEXEC), "create"));
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { ::unlink(draft_.c_str()); }

  [[nodiscard]] std::uint64_t size() const { return size_; }

  void append(std::string_view bytes) {
    pending_ += bytes;
    size_ += bytes.size();
    if (pending_.size() >= kFlushSize) {
      flush();
    }
  }

  bool publish() {
    flush();
    os::checked(::close(file_.release()), "write");  // NFS reports a full disk here
    if (::link(draft_.c_str(), path_.c_str()) == 0) {
      return true;
    }
    if (exists(path_)) {
      return false;
    }
    os::checked(::rename(draft_.c_str(), path_.c_str()), "rename");  // not all file systems have links
    return true;
  }

 private:
  void flush() {
    for (std::string_view rest = pending_; !rest.empty();) {
      const ssize_t count = ::write(file_.get(), rest.data(), rest.size());
      if (count >= 0 || errno != EINTR) {
        rest.remove_prefix(os::checked(count, "write"));
      }
    }
    pending_.clear();
  }

  std::string path_;
  std::string draft_;
  os::Descriptor file_;
  std::string pending_;
  std::uint64_t size_ = 0;
};

// In GNU tar's format. Returns where the text starts.
std::uint64_t append_member(Draft& draft, std::string_view name, std::string_view text, FileTime modified,
                            char type = '0') {
  if (name.size() > kNameField) {
    append_member(draft, "././@LongLink", std::string(name) + '\0', {}, 'L');
  }
  std::string header(kBlock, '\0');
  const auto put_octal = [&](std::size_t start, std::size_t digits, std::uint64_t value) {
    for (std::size_t digit = digits; digit-- > 0; value /= 8) {
      header[start + digit] = static_cast<char>('0' + value % 8);
    }
  };
  name.copy(header.data(), kNameField);
  put_octal(100, 7, 0644);
  put_octal(108, 7, 0);  // owner
  put_octal(116, 7, 0);  // group
  put_octal(124, 11, text.size());
  put_octal(136, 11, std::chrono::floor<std::chrono::seconds>(modified).time_since_epoch().count());
  header.replace(148, 8, 8, ' ');  // the checksum counts itself as blanks
  header[156] = type;
  header.replace(257, 7, "ustar  ");
  put_octal(148, 7, std::accumulate(header.begin(), header.end(), 0U, [](unsigned sum, unsigned char byte) {
              return sum + byte;
            }));
  draft.append(header);
  const std::uint64_t start = draft.size();
  draft.append(text);
  draft.append(std::string((kBlock - text.size() % kBlock) % kBlock, '\0'));
  return start;
}

[[noreturn]] void throw_damaged() { throw std::system_error(EBADMSG, std::generic_category(), "read"); }

os::Descriptor open_to_read(const std::string& path) {
  return os::Descriptor(os::checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"));
}

// Tells the file from a later one of the same name.
std::array<std::int64_t, 3> identity_of(const os::Descriptor& file) {
  struct stat facts {};
  os::checked(::fstat(file.get(), &facts), "stat");
  return {facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec};
}

void read_at(const os::Descriptor& file, std::uint64_t offset, void* into, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count =
        ::pread(file.get(), static_cast<char*>(into) + done, size - done, static_cast<off_t>(offset + done));
    if (count == 0) {
      throw_damaged();
    }
    if (count > 0 || errno != EINTR) {
      done += os::checked(count, "read");
    }
  }
}

bool fits(std::uint64_t offset, std::uint64_t size, std::uint64_t room) {
  return offset <= room && size <= room - offset;
}

}  // namespace

bool Archive::write(const std::string& path, const Listing& listing, FileTime unchanged_since) {
  const FileTime started = std::chrono::system_clock::now();
  Draft draft(path);
  std::vector<Entry> entries;
  std::string paths;
  for (const auto& [name, found] : listing) {
    Entry entry{.kind = found.kind,
                .settled = is_settled(found.stamp, started),
                .path_offset = static_cast<std::uint32_t>(paths.size()),
                .path_size = static_cast<std::uint32_t>(name.size()),
                .offset = paths.size() + name.size(),
                .size = found.target.size(),
                .stamp = found.stamp};
    if (found.kind == Kind::file) {
      const auto text = read_file(name, Limits{}.bytes);
      // Looked at after the reading, which an edit may have overtaken.
      const auto is_too_new = [&](const std::string& file) {
        const auto stamp = stamp_of(file);
        return !stamp || stamp->changed > unchanged_since;
      };
      if (!text || (unchanged_since != FileTime::max() && is_too_new(name))) {
        continue;
      }
      entry.offset = append_member(draft, std::string_view(name).substr(1), *text, found.stamp.modified);
      entry.size = text->size();
    }
    paths.append(name).append(found.target);
    entries.push_back(entry);
  }
  draft.append(std::string(2 * kBlock, '\0'));  // where tar stops
  const Trailer trailer{entries.size(), paths.size(), kFormat};
  draft.append(bytes_of<Entry>(entries));
  draft.append(paths);
  draft.append(bytes_of<Trailer>({&trailer, 1}));
  return draft.publish();
}

Archive::Archive(std::string path) : path_(std::move(path)) {
  const os::Descriptor file = open_to_read(path_);
  identity_ = identity_of(file);
  std::uint64_t end = os::checked(::lseek(file.get(), 0, SEEK_END), "seek");
  // The parts are found from the end backwards.
  const auto step_back = [&](std::uint64_t count, std::uint64_t size) {
    if (count > end / size) {
      throw_damaged();
    }
    return end -= count * size;
  };
  Trailer trailer{};
  read_at(file, step_back(1, sizeof trailer), &trailer, sizeof trailer);
  if (trailer.format != kFormat) {
    throw_damaged();
  }
  step_back(trailer.path_bytes, 1);
  paths_.resize(trailer.path_bytes);
  read_at(file, end, paths_.data(), paths_.size());
  step_back(trailer.entries, sizeof(Entry));
  entries_.resize(trailer.entries);
  read_at(file, end, entries_.data(), entries_.size() * sizeof(Entry));
  for (const Entry& entry : entries_) {
    if (!fits(entry.path_offset, entry.path_size, paths_.size()) ||
        !fits(entry.offset, entry.size, entry.kind == Kind::file ? end : paths_.size())) {
      throw_damaged();
    }
  }
}

std::vector<Archive::Entry>::const_iterator Archive::first_from(std::string_view path) const {
  return std::ranges::lower_bound(entries_, path, {}, [&](const Entry& entry) { return path_of(entry); });
}

const Archive::Entry* Archive::find(std::string_view path) const {
  const auto entry = first_from(path);
  return entry != entries_.end() && path_of(*entry) == path ? &*entry : nullptr;
}

std::span<const Archive::Entry> Archive::below(std::string_view folder) const {
  std::string after = join(folder, "");
  const auto first = first_from(after + '\0');
  ++after.back();
  return {first, first_from(after)};
}

std::string_view Archive::path_of(const Entry& entry) const {
  return std::string_view(paths_).substr(entry.path_offset, entry.path_size);
}

std::string_view Archive::target_of(const Entry& link) const {
  return std::string_view(paths_).substr(link.offset, link.size);
}

std::string Archive::text_of(const Entry& file) const {
  const os::Descriptor archive = open_to_read(path_);
  if (identity_of(archive) != identity_) {
    throw std::system_error(ESTALE, std::generic_category(), "read");
  }
  std::string text(file.size, '\0');
  read_at(archive, file.offset, text.data(), text.size());
  return text;
}

bool Archive::is_current(const Entry& file, const std::string& live, const Stamp& stamp) const {
  return (file.settled != 0 && file.stamp == stamp) ||
         (stamp.size == file.size && read_file(live, file.size) == text_of(file));
}

bool Archive::is_current(const Listing& listing) const {
  auto entry = entries_.begin();
  for (const auto& [path, found] : listing) {
    const bool is_file = found.kind == Kind::file;
    if (entry == entries_.end() || path_of(*entry) != path) {
      if (is_file && ::access(path.c_str(), R_OK) != 0) {
        continue;  // it would be left out again
      }
      return false;
    }
    if (entry->kind != found.kind ||
        !(is_file ? is_current(*entry, path, found.stamp) : target_of(*entry) == found.target)) {
      return false;
    }
    ++entry;
  }
  return entry == entries_.end();
}

}  // namespace instep::source
