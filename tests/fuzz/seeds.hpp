// Valid inputs for a fuzzer to begin with. They are made at run time, so they follow the formats.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

inline void write_seeds(const std::vector<std::string>& seeds) {
  const char* folder = std::getenv("INSTEP_FUZZ_CORPUS");
  for (std::size_t index = 0; folder != nullptr && index < seeds.size(); ++index) {
    std::ofstream(std::filesystem::path(folder) / ("seed-" + std::to_string(index)), std::ios::binary)
        << seeds[index];
  }
}

// Whatever a verdict holds, it prints as at most 25 lines with no control character.
template <typename Verdict>
void check_printing(const Verdict& verdict) {
  const std::string text = format(
      verdict, [](const std::string& file, int) { return std::pair(file, file); }, "footer");
  int lines = 0;
  for (const char letter : text) {
    lines += letter == '\n' ? 1 : 0;
    if (lines > 25 || (letter != '\n' && static_cast<unsigned char>(letter) < ' ')) {
      std::abort();
    }
  }
}
