// A run's frozen source: a folder that all its processes share, and one process's view of it.
//
//   launch.tar    what was found at launch
//   folder-*.tar  a folder that a process has since imported from, as far as it was unchanged since launch
//   written-*     marks a file that the program has written, so that the live file counts
//   edited-*      marks a file whose edit the user has been told of
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "instep/source/archive.hpp"

namespace instep::source {

// Makes the folder, or empties it, and saves what the search finds. If `earlier` is a folder that holds the
// same, they share their disk space. Throws TooLarge or std::system_error.
void freeze(const std::string& folder, const Search& search, const std::string& earlier);

// Paths may be spelled in any way. It is not for several threads at once.
class Snapshot {
 public:
  Snapshot(std::string folder, FileTime launched);

  // With links as they were at launch.
  [[nodiscard]] std::optional<std::string> real_path(const std::string& path) const;
  [[nodiscard]] bool has_file(const std::string& path) const;
  [[nodiscard]] bool has_folder(const std::string& path) const;

  // Empty where the live file counts.
  std::optional<std::string> read(const std::string& path);
  // This process is about to run the file. Returns whether it is frozen.
  bool note_load(const std::string& path);
  // Python's bytecode cache goes by the live file's size and date, in whole seconds.
  [[nodiscard]] bool may_use_bytecode(const std::string& path) const;
  [[nodiscard]] bool runs_edited_file() const;
  // Whether the file is frozen, and the live one is gone or has another text.
  [[nodiscard]] bool differs(const std::string& path) const;
  // Whether the live file was made or changed after launch, and not by the program.
  [[nodiscard]] bool is_foreign_addition(const std::string& path) const;
  // True for one process only, and only for the first few files that have been edited.
  [[nodiscard]] bool claim_notice_of_edit(const std::string& path) const;

  // Freezes the search's one root, unless that has been done. Only one process gets the TooLarge.
  void cover(const Search& search);
  // This process is about to write the file, or to replace the folder.
  void note_write(const std::string& path);

 private:
  struct Place {
    const Archive* archive = nullptr;
    const Archive::Entry* entry = nullptr;

    [[nodiscard]] bool is(Kind kind) const { return entry != nullptr && entry->kind == kind; }
  };

  [[nodiscard]] Place find(const std::string& real) const;
  [[nodiscard]] Place frozen_file(const std::string& path) const;
  [[nodiscard]] bool is_folder(const std::string& real) const;
  [[nodiscard]] bool is_covered(const std::string& real) const;
  [[nodiscard]] std::string name_for(std::string_view prefix, std::string_view real) const;
  void note_file_write(const std::string& real);
  bool open_new_archives();

  std::string folder_;
  FileTime launched_;
  std::vector<Archive> archives_;  // that of the launch comes first
  std::set<std::string> opened_;
  std::set<std::string> loaded_;
  std::set<std::string> rewritten_;  // by this process, after it had loaded them
};

}  // namespace instep::source
