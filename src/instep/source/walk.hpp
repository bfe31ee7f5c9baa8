// Finds a project's Python files, without reading through its data folders and environments.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "instep/source/files.hpp"

namespace instep::source {

enum class Kind : std::uint32_t {
  file,
  link,
  folder,   // all its Python files are listed
  passage,  // a folder that is only known to lead to something listed
};

struct Found {
  Kind kind;
  Stamp stamp;         // of a file
  std::string target;  // of a link
};

// By real path.
using Listing = std::map<std::string, Found>;

struct Limits {
  std::uint64_t files = 20'000;
  std::uint64_t folders = 20'000;
  std::uint64_t bytes = 256 << 20;
};

// Its text completes "there are ...".
class TooLarge : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Search {
  std::vector<std::string> roots;    // folders and single files
  std::vector<std::string> skipped;  // real paths of folders
  std::string home;                  // in it and above it, only packages are entered
  Limits limits;
};

Listing find_source(const Search& search);

}  // namespace instep::source
