#include "instep/os/procfs.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <sstream>
#include <string>

#include "instep/os/descriptor.hpp"

namespace instep::os {
namespace {

std::string read_file(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t size = 0; (size = read(file.get(), block.data(), block.size())) > 0;) {
    text.append(block.data(), static_cast<std::size_t>(size));
  }
  return text;
}

std::string folder_of(pid_t pid) { return "/proc/" + std::to_string(pid); }

std::string folder_of(pid_t pid, pid_t thread) { return folder_of(pid) + "/task/" + std::to_string(thread); }

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::uint64_t number(const std::string& word) { return std::strtoull(word.c_str(), nullptr, 0); }

std::optional<std::uint64_t> number_after(const std::string& text, std::string_view key) {
  const std::vector<std::string> words = words_of(text);
  const auto found = std::ranges::find(words, key);
  return words.end() - found >= 2 ? std::optional(number(found[1])) : std::nullopt;
}

std::vector<pid_t> numbered_entries(const std::string& path) {
  std::vector<pid_t> entries;
  if (DIR* folder = opendir(path.c_str())) {
    while (const dirent* entry =
               readdir(folder)) {  // NOLINT(concurrency-mt-unsafe): the stream is ours alone
      if (const auto id = static_cast<pid_t>(number(entry->d_name)); id > 0) {
        entries.push_back(id);
      }
    }
    closedir(folder);
  }
  return entries;
}

std::vector<pid_t> children_of(pid_t pid) {
  static const bool listed = access("/proc/thread-self/children", R_OK) == 0;
  if (!listed) {
    std::vector<pid_t> all = numbered_entries("/proc");
    std::erase_if(all, [&](pid_t other) { return read_stat(other).value_or(ProcessStat{}).parent != pid; });
    return all;
  }
  std::vector<pid_t> children;
  const std::string tasks = folder_of(pid) + "/task/";
  for (const pid_t thread : numbered_entries(tasks)) {
    for (const std::string& child : words_of(read_file(tasks + std::to_string(thread) + "/children"))) {
      children.push_back(static_cast<pid_t>(number(child)));
    }
  }
  return children;
}

}  // namespace

std::optional<ProcessStat> read_stat(pid_t pid) {
  const std::string text = read_file(folder_of(pid) + "/stat");
  // The name may hold anything, spaces and brackets too. proc(5) numbers the field after it 3.
  const std::vector<std::string> words = words_of(text.substr(text.rfind(')') + 1));
  if (words.size() < 22) {
    return std::nullopt;
  }
  const auto field = [&](std::size_t index) {
    return index - 3 < words.size() ? number(words[index - 3]) : 0;
  };
  const std::uint64_t ticks = field(14) + field(15) + field(16) + field(17);
  return ProcessStat{.state = words[0][0],
                     .parent = static_cast<pid_t>(field(4)),
                     .cpu = std::chrono::milliseconds(ticks * 1000 / sysconf(_SC_CLK_TCK)),
                     .resident_bytes = field(24) * sysconf(_SC_PAGESIZE),
                     .exit_status = static_cast<int>(field(52))};
}

std::string command_line(pid_t pid) { return read_file(folder_of(pid) + "/cmdline"); }

Traffic read_traffic(pid_t pid) {
  const std::string text = read_file(folder_of(pid) + "/io");
  return {number_after(text, "rchar:").value_or(0), number_after(text, "wchar:").value_or(0)};
}

Usage usage_of(std::span<const pid_t> pids) {
  Usage usage;
  for (const pid_t pid : pids) {
    const Traffic traffic = read_traffic(pid);
    usage.cpu += read_stat(pid).value_or(ProcessStat{}).cpu;
    usage.traffic += traffic.read + traffic.written;
  }
  return usage;
}

Queueing queueing_of(std::span<const pid_t> pids) {
  Queueing total;
  for (const pid_t pid : pids) {
    const std::vector<std::string> words = words_of(read_file(folder_of(pid) + "/schedstat"));
    if (words.size() >= 2 && number(words[0]) != 0) {  // some kernels keep no count
      total.past += std::chrono::nanoseconds(number(words[1]));
      total.ready_now |= read_stat(pid).value_or(ProcessStat{}).state == 'R';
    }
  }
  return total;
}

std::vector<pid_t> descendants_of(pid_t pid, std::span<const pid_t> except) {
  std::vector<pid_t> tree{pid};
  for (std::size_t next = 0; next < tree.size(); ++next) {
    std::ranges::copy_if(children_of(tree[next]), std::back_inserter(tree),
                         [&](pid_t child) { return std::ranges::find(except, child) == except.end(); });
  }
  tree.erase(tree.begin());
  return tree;
}

bool descends_from(pid_t pid, pid_t ancestor) {
  while (pid > 0 && pid != ancestor) {
    pid = read_stat(pid).value_or(ProcessStat{}).parent;
  }
  return pid == ancestor;
}

std::vector<pid_t> threads_of(pid_t pid) { return numbered_entries(folder_of(pid) + "/task"); }

std::string command_line_of(pid_t pid) { return read_file(folder_of(pid) + "/cmdline"); }

Wait wait_of(pid_t pid, pid_t thread) {
  // The call's number, then its arguments. A futex has an address, an operation, a value and a timeout.
  const auto call = words_of(read_file(folder_of(pid, thread) + "/syscall"));
  if (call.size() <= 4) {
    return Wait::other;
  }
  switch (number(call[0])) {
    case SYS_futex:
      if (number(call[4]) != 0) {
        return Wait::other;
      }
      return (number(call[2]) & FUTEX_PRIVATE_FLAG) != 0 ? Wait::private_lock : Wait::shared_lock;
    case SYS_read:
      return Wait::read;
    case SYS_wait4:
      return Wait::child;
    default:
      return Wait::other;
  }
}

std::uint64_t wakings_of(pid_t pid, pid_t thread) {
  return number_after(read_file(folder_of(pid, thread) + "/status"), "voluntary_ctxt_switches:").value_or(0);
}

bool blocked_for_good(pid_t pid, pid_t thread) { return wait_of(pid, thread) == Wait::private_lock; }

std::optional<std::uint64_t> out_of_memory_kills() {
  std::istringstream lines(read_file("/proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const std::string path = line.substr(line.find(':', line.find(':') + 1) + 1);
    std::string file;
    if (line.starts_with("0::")) {
      file = "/sys/fs/cgroup" + path + "/memory.events";
    } else if (line.find(":memory:") != std::string::npos) {
      file = "/sys/fs/cgroup/memory" + path + "/memory.oom_control";
    }
    if (const auto kills = number_after(read_file(file), "oom_kill")) {
      return kills;
    }
  }
  return std::nullopt;
}

bool read_memory(pid_t pid, std::uint64_t address, std::span<std::byte> out) {
  const iovec local{out.data(), out.size()};
  const iovec remote{reinterpret_cast<void*>(address), out.size()};  // NOLINT(performance-no-int-to-ptr)
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == std::ssize(out);
}

}  // namespace instep::os
