// Real pipes, terminals and folders for the relay's tests to use as consoles and logs.
#pragma once

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "instep/os/clock.hpp"
#include "instep/supervisor/output/channel.hpp"
#include "instep/supervisor/output/relay.hpp"

namespace instep::supervisor::relay_test {

inline void put(const os::Descriptor& end, std::string_view text) {
  while (!text.empty()) {
    text.remove_prefix(os::checked(::write(end.get(), text.data(), text.size()), "write"));
  }
}

inline std::string contents(const std::filesystem::path& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

inline std::size_t occurrences(std::string_view text, std::string_view part) {
  std::size_t count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + part.size())) {
    ++count;
  }
  return count;
}

// A console, with the end from which a test reads what it shows.
struct Screen {
  os::Descriptor viewer;
  os::Descriptor console;

  static Screen pipe() {
    std::array<int, 2> ends{};
    os::checked(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
    return {os::Descriptor(ends[0]), os::Descriptor(ends[1])};
  }

  static Screen terminal() {
    const os::Descriptor model(os::checked(::posix_openpt(O_RDWR | O_NOCTTY), "posix_openpt"));
    auto channel = output::open_channel(model.get());
    return {std::move(channel.relay_end), std::move(channel.rank_end)};
  }

  // Reads until `size` bytes have come, or none for `patience`.
  [[nodiscard]] std::string read(std::size_t size,
                                 std::chrono::milliseconds patience = std::chrono::seconds(20)) const {
    std::string text(size, '\0');
    std::size_t filled = 0;
    pollfd input{.fd = viewer.get(), .events = POLLIN};
    while (filled<size&& ::poll(&input, 1, static_cast<int>(patience.count()))> 0) {
      const ssize_t count = ::read(viewer.get(), &text[filled], size - filled);
      if (count <= 0) {
        break;
      }
      filled += count;
    }
    text.resize(filled);
    return text;
  }

  [[nodiscard]] std::string shown() const { return read(std::size_t{1} << 20, {}); }
};

class RelayTest : public testing::Test {
 protected:
  RelayTest() {
    std::string pattern = testing::TempDir() + "relay-XXXXXX";
    folder_ = ::mkdtemp(pattern.data());
  }
  ~RelayTest() override { std::filesystem::remove_all(folder_); }

  [[nodiscard]] std::string path(const std::string& name) const { return folder_ / name; }

  [[nodiscard]] os::Descriptor create(const std::string& name) const {
    return os::Descriptor(os::checked(::open(path(name).c_str(), O_WRONLY | O_CREAT, 0600), "open"));
  }

  Screen out_ = Screen::pipe();
  Screen err_ = Screen::pipe();

 private:
  std::filesystem::path folder_;
};

}  // namespace instep::supervisor::relay_test
