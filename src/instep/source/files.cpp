#include "instep/source/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>

#include "instep/os/descriptor.hpp"

namespace instep::source {
namespace {

constexpr int kMostLinks = 40;  // as in the kernel

FileTime time_of(std::int64_t seconds, std::int64_t nanoseconds) {
  // Unsigned, because a file may bear a date that does not fit.
  const auto count = static_cast<std::uint64_t>(seconds) * 1'000'000'000U + nanoseconds;
  return FileTime(std::chrono::nanoseconds(static_cast<std::int64_t>(count)));
}

}  // namespace

std::optional<Stamp> stamp_of(const std::string& path) {
  struct statx facts {};
  // NFS would otherwise hide an edit from another host for up to a minute.
  if (::statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &facts) == 0) {
    if (!S_ISREG(facts.stx_mode)) {
      return std::nullopt;
    }
    return Stamp{facts.stx_ino, facts.stx_size, time_of(facts.stx_mtime.tv_sec, facts.stx_mtime.tv_nsec),
                 time_of(facts.stx_ctime.tv_sec, facts.stx_ctime.tv_nsec)};
  }
  struct stat plain {};  // old kernels and some containers refuse statx
  if (::stat(path.c_str(), &plain) != 0 || !S_ISREG(plain.st_mode)) {
    return std::nullopt;
  }
  return Stamp{plain.st_ino, static_cast<std::uint64_t>(plain.st_size),
               time_of(plain.st_mtim.tv_sec, plain.st_mtim.tv_nsec),
               time_of(plain.st_ctim.tv_sec, plain.st_ctim.tv_nsec)};
}

std::optional<std::string> read_file(const std::string& path, std::uint64_t limit) {
  const os::Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts {};
  if (!file || ::fstat(file.get(), &facts) != 0 || !S_ISREG(facts.st_mode) ||
      static_cast<std::uint64_t>(facts.st_size) > limit) {
    return std::nullopt;
  }
  std::string text(facts.st_size + 1, '\0');
  for (std::size_t size = 0; size <= limit;) {
    if (size == text.size()) {
      text.resize(2 * size);
    }
    const ssize_t count = ::read(file.get(), text.data() + size, text.size() - size);
    if (count == 0) {
      text.resize(size);
      return text;
    }
    if (count > 0) {
      size += count;
    } else if (errno != EINTR) {
      break;
    }
  }
  return std::nullopt;
}

std::optional<std::string> read_link(const std::string& path) {
  std::array<char, PATH_MAX> target;
  const ssize_t size = ::readlink(path.c_str(), target.data(), target.size());
  return size > 0 ? std::optional(std::string(target.data(), size)) : std::nullopt;
}

bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

std::string join(std::string_view folder, std::string_view name) {
  return std::string(folder).append(folder.ends_with('/') ? "" : "/").append(name);
}

std::string parent_of(std::string_view path) {
  return std::string(path.substr(0, std::max<std::size_t>(path.rfind('/'), 1)));
}

bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) &&
         (path.size() == folder.size() || folder.ends_with('/') || path[folder.size()] == '/');
}

std::optional<std::string> resolve(std::string_view path, const LinkReader& link_at) {
  std::string done = "/";
  if (!path.starts_with('/')) {
    std::array<char, PATH_MAX> here;
    if (::getcwd(here.data(), here.size()) == nullptr) {
      return std::nullopt;
    }
    done = here.data();
  }
  std::string rest(path);
  for (int links = 0; !rest.empty();) {
    const std::string name = rest.substr(0, rest.find('/'));
    rest.erase(0, name.size() + 1);
    if (name == "..") {
      done = parent_of(done);
    } else if (!name.empty() && name != ".") {
      std::string next = join(done, name);
      if (const auto target = link_at(next)) {
        if (++links > kMostLinks) {
          return std::nullopt;
        }
        rest = join(*target, rest);
        done = target->starts_with('/') ? "/" : done;
      } else {
        done = std::move(next);
      }
    }
  }
  return done;
}

}  // namespace instep::source
