#include "instep/source/snapshot.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <filesystem>

#include "instep/os/descriptor.hpp"

namespace instep::source {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLaunch = "launch.tar";
constexpr std::string_view kFolder = "folder-";
constexpr std::string_view kWritten = "written-";
constexpr std::string_view kEdited = "edited-";
constexpr std::size_t kMostNotices = 5;

std::vector<std::string> files_named(const std::string& folder, std::string_view prefix) {
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (entry->path().filename().native().starts_with(prefix)) {
      paths.push_back(entry->path());
    }
  }
  return paths;
}

// Returns whether the mark is new. An empty file needs no block, so this works on a full disk.
bool mark(const std::string& path) {
  return bool(os::Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)));
}

bool share(const std::string& earlier, const std::string& path, const Listing& listing) {
  try {
    // Linked first, so that what is checked cannot be replaced meanwhile.
    if (::link(earlier.c_str(), path.c_str()) == 0 && Archive(path).is_current(listing)) {
      return true;
    }
  } catch (const std::system_error&) {
    // A damaged archive is as good as none.
  }
  ::unlink(path.c_str());
  return false;
}

}  // namespace

void freeze(const std::string& folder, const Search& search, const std::string& earlier) {
  for (const std::string_view prefix : {kLaunch, kFolder, kWritten, kEdited}) {
    for (const std::string& path : files_named(folder, prefix)) {
      fs::remove(path);
    }
  }
  const Listing listing = find_source(search);
  fs::create_directories(folder);
  const std::string path = join(folder, kLaunch);
  if (earlier.empty() || !share(join(earlier, kLaunch), path, listing)) {
    Archive::write(path, listing);
  }
}

Snapshot::Snapshot(std::string folder, FileTime launched) : folder_(std::move(folder)), launched_(launched) {
  archives_.emplace_back(join(folder_, kLaunch));
  open_new_archives();
}

std::optional<std::string> Snapshot::real_path(const std::string& path) const {
  return resolve(path, [&](const std::string& step) -> std::optional<std::string> {
    const Place place = find(step);
    if (place.is(Kind::link)) {
      return std::string(place.archive->target_of(*place.entry));
    }
    return place.entry == nullptr ? read_link(step) : std::nullopt;
  });
}

bool Snapshot::has_file(const std::string& path) const { return frozen_file(path).entry != nullptr; }

bool Snapshot::has_folder(const std::string& path) const { return is_folder(real_path(path).value_or("")); }

std::optional<std::string> Snapshot::read(const std::string& path) {
  Place place = frozen_file(path);
  if (place.entry == nullptr && open_new_archives()) {
    place = frozen_file(path);
  }
  return place.entry == nullptr ? std::nullopt : std::optional(place.archive->text_of(*place.entry));
}

bool Snapshot::note_load(const std::string& path) {
  const std::string real = real_path(path).value_or("");
  if (rewritten_.contains(real)) {
    mark(name_for(kWritten, real));
    return false;
  }
  if (!has_file(path)) {
    return false;
  }
  loaded_.insert(real);
  return true;
}

bool Snapshot::may_use_bytecode(const std::string& path) const {
  const auto stamp = stamp_of(path);
  return stamp && is_settled(*stamp) && !differs(path);
}

bool Snapshot::runs_edited_file() const {
  return std::ranges::any_of(loaded_, [&](const std::string& path) { return differs(path); });
}

bool Snapshot::differs(const std::string& path) const {
  const Place place = frozen_file(path);
  if (place.entry == nullptr) {
    return false;
  }
  const auto stamp = stamp_of(path);
  return !stamp || !place.archive->is_current(*place.entry, path, *stamp);
}

bool Snapshot::is_foreign_addition(const std::string& path) const {
  const auto stamp = stamp_of(path);
  return stamp && stamp->changed > launched_ && !exists(name_for(kWritten, real_path(path).value_or("")));
}

bool Snapshot::claim_notice_of_edit(const std::string& path) const {
  return differs(path) && exists(path) && files_named(folder_, kEdited).size() < kMostNotices &&
         mark(name_for(kEdited, real_path(path).value_or("")));
}

void Snapshot::cover(const Search& search) {
  const auto real = real_path(search.roots.at(0));
  if (!real || is_covered(*real) || (open_new_archives() && is_covered(*real))) {
    return;
  }
  const std::string path = name_for(kFolder, *real) + ".tar";
  std::error_code ignored;
  if (opened_.contains(path) || !fs::is_directory(*real, ignored)) {
    return;
  }
  Listing listing;
  std::exception_ptr too_large;
  try {
    listing = find_source(search);
  } catch (const TooLarge&) {
    too_large = std::current_exception();  // the empty archive spares the other processes the search
  }
  // A folder that the program has made and filled, as compilers do, is not worth a file.
  const auto is_old_file = [&](const auto& item) {
    return item.second.kind == Kind::file && item.second.stamp.changed <= launched_;
  };
  if (too_large || std::ranges::any_of(listing, is_old_file)) {
    const bool is_first = Archive::write(path, listing, launched_);
    open_new_archives();
    if (too_large && is_first) {
      std::rethrow_exception(too_large);
    }
  }
}

void Snapshot::note_write(const std::string& path) {
  const std::string real = real_path(path).value_or("/");
  if (real.ends_with(".py") || find(real).is(Kind::file)) {
    note_file_write(real);
    return;
  }
  for (const Archive& archive : archives_) {
    for (const Archive::Entry& entry : archive.below(real)) {
      if (entry.kind == Kind::file && real != "/") {
        note_file_write(std::string(archive.path_of(entry)));
      }
    }
  }
}

// A program that writes a module before it uses it is making that module. One that overwrites a module that
// it already runs keeps that text for its workers and restarts, unless it loads the module again.
void Snapshot::note_file_write(const std::string& real) {
  const std::string folder = parent_of(real);
  if (loaded_.contains(real)) {
    rewritten_.insert(real);
  } else if (is_folder(folder) || is_covered(parent_of(folder)) ||
             (open_new_archives() && is_folder(folder))) {
    mark(name_for(kWritten, real));
  }
}

Snapshot::Place Snapshot::find(const std::string& real) const {
  for (const Archive& archive : archives_) {
    if (const Archive::Entry* entry = archive.find(real)) {
      return {&archive, entry};
    }
  }
  return {};
}

Snapshot::Place Snapshot::frozen_file(const std::string& path) const {
  const std::string real = real_path(path).value_or("");
  const Place place = find(real);
  return place.is(Kind::file) && !exists(name_for(kWritten, real)) ? place : Place{};
}

bool Snapshot::is_folder(const std::string& real) const {
  const Place place = find(real);
  return place.is(Kind::folder) || place.is(Kind::passage);
}

bool Snapshot::is_covered(const std::string& real) const {
  return std::ranges::any_of(archives_, [&](const Archive& archive) {
    return Place{&archive, archive.find(real)}.is(Kind::folder);
  });
}

std::string Snapshot::name_for(std::string_view prefix, std::string_view real) const {
  return join(folder_, prefix) + std::to_string(std::hash<std::string_view>{}(real));
}

bool Snapshot::open_new_archives() {
  const std::size_t before = archives_.size();
  for (const std::string& path : files_named(folder_, kFolder)) {
    if (path.ends_with(".tar") && opened_.insert(path).second) {
      archives_.emplace_back(path);
    }
  }
  return archives_.size() > before;
}

}  // namespace instep::source
