#include "instep/source/walk.hpp"

#include <dirent.h>
#include <sys/stat.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <memory>
#include <set>

namespace instep::source {
namespace {

// Effort is counted in directory entries read.
using Effort = std::size_t;
constexpr Effort kToOpen = 40;
constexpr Effort kToProbe = 5;
// A folder is left after this many entries in a row that are not Python.
constexpr Effort kPatience = 1'000;
constexpr Effort kPatienceWithCode = 5'000;
// What may be spent in vain below a folder with code, and below its child without. That halves with each
// level.
constexpr Effort kAllowance = 40'000;
constexpr Effort kAllowanceWithoutCode = 8'000;

struct Contents {
  std::vector<std::string> python;  // links too
  std::vector<std::string> folders;
  Effort effort = kToOpen;
  bool complete = false;
  bool installed = false;  // it is an environment, or pip has installed packages in it
  bool clone = false;
};

bool is_never_source(std::string_view name) {
  return name.starts_with('.') || name == "__pycache__" || name == "site-packages" ||
         name == "dist-packages" || name == "node_modules";
}

Contents read_folder(const std::string& path, Effort patience) {
  Contents contents;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir(path.c_str()), ::closedir);
  for (Effort in_vain = 0; folder && in_vain < patience; ++in_vain, ++contents.effort) {
    const dirent* entry = ::readdir(folder.get());
    if (entry == nullptr) {
      contents.complete = true;
      break;
    }
    const std::string_view name = entry->d_name;
    const bool unknown = entry->d_type == DT_UNKNOWN;
    if (name == "pyvenv.cfg" || name == "conda-meta" || name.ends_with(".dist-info")) {
      contents.installed = true;
    } else if (name == ".git") {
      contents.clone = entry->d_type == DT_DIR;  // a submodule's is a file
    } else if (is_never_source(name)) {
      continue;
    } else if (name.ends_with(".py") && entry->d_type != DT_DIR) {
      contents.python.emplace_back(name);
      in_vain = 0;
      patience = std::max(patience, kPatienceWithCode);
    } else if (entry->d_type == DT_DIR ||
               ((unknown || entry->d_type == DT_LNK) && name.find('.') == std::string_view::npos)) {
      contents.folders.emplace_back(name);
    }
  }
  return contents;
}

// Numbered folders are mostly runs, shards and classes, so they wait until the others have had their turn.
void sort_by_promise(std::vector<std::string>& names) {
  std::ranges::sort(names);
  std::stable_partition(names.begin(), names.end(), [](const std::string& name) {
    return name.find_first_of("0123456789") == std::string::npos;
  });
}

class Walk {
 public:
  explicit Walk(const Search& search) : search_(search) {}

  Listing run() && {
    for (const std::string& root : search_.roots) {
      add_root(root);
    }
    // Breadth first, so that one deep data folder cannot use up its siblings' allowance.
    for (std::size_t next = 0; next < visits_.size(); ++next) {
      look_into(visits_[next]);
    }
    return std::move(listing_);
  }

 private:
  struct Visit {
    std::string path;
    Visit* parent = nullptr;  // none for a root
    bool has_code = false;
    Effort allowance = kAllowance;
    Effort spent = 0;
  };

  void add_root(const std::string& root) {
    const auto path = resolve_and_note(root);
    if (path && !add_file(*path)) {
      visits_.push_back({.path = *path});
    }
  }

  void look_into(Visit& visit) {
    const bool is_root = visit.parent == nullptr;
    // A package is worth a look even when the allowance has run out.
    if (!is_root && !may_spend(visit, 2)) {
      return;
    }
    const bool is_package = exists(join(visit.path, "__init__.py"));
    const bool is_wanted = is_root || is_package;
    if (!is_wanted && (!may_spend(visit, 1) || is_within(search_.home, visit.parent->path))) {
      charge(visit, kToProbe);
      return;
    }
    const std::string spelling = visit.path;
    const bool is_link = read_link(spelling).has_value();
    if (is_link) {
      visit.path = resolve(spelling, read_link).value_or("/");
      if (!is_root && is_within(spelling, visit.path)) {
        return;  // it leads back up
      }
    }
    if (is_skipped(visit.path) || seen_.contains(visit.path)) {
      if (is_link && listing_.contains(visit.path)) {
        resolve_and_note(spelling);
      }
      return;
    }
    if (++folders_ > search_.limits.folders) {
      throw TooLarge("more than " + std::to_string(search_.limits.folders) + " folders");
    }

    const Effort patience = is_package ? kPatienceWithCode : kPatience;
    Contents contents = read_folder(visit.path, is_root ? std::numeric_limits<Effort>::max() : patience);
    const bool is_foreign = !is_wanted && (contents.installed || contents.clone);
    // A link may lead to a whole shared disk, so it is followed only straight to code.
    const bool is_data = !is_wanted && contents.python.empty() && (is_link || !contents.complete);
    if (is_foreign || is_data) {
      charge(visit, contents.effort);
      return;
    }
    seen_.insert(visit.path);
    if (is_link) {
      resolve_and_note(spelling);
    }
    take(visit, contents);
  }

  void take(Visit& visit, Contents& contents) {
    visit.has_code = visit.parent == nullptr || !contents.python.empty();
    if (visit.has_code) {
      note(visit.path, {contents.complete ? Kind::folder : Kind::passage});
    } else {
      visit.allowance = std::min(kAllowanceWithoutCode, visit.parent->allowance / 2);
      charge(visit, contents.effort);
    }
    if (contents.complete) {
      complete_.insert(visit.path);
    }
    for (const std::string& name : contents.python) {
      const std::string path = join(visit.path, name);
      if (const auto real = read_link(path) ? resolve_and_note(path) : path) {
        add_file(*real);
      }
    }
    sort_by_promise(contents.folders);
    for (const std::string& name : contents.folders) {
      visits_.push_back({.path = join(visit.path, name), .parent = &visit});
    }
  }

  // Each folder above, up to the nearest with code, must have something left.
  static bool may_spend(const Visit& visit, Effort times) {
    for (const Visit* above = visit.parent; above != nullptr; above = above->parent) {
      if (above->spent >= times * above->allowance) {
        return false;
      }
      if (above->has_code) {
        break;
      }
    }
    return true;
  }

  static void charge(const Visit& visit, Effort effort) {
    for (Visit* above = visit.parent; above != nullptr; above = above->has_code ? nullptr : above->parent) {
      above->spent += effort;
    }
  }

  [[nodiscard]] bool is_skipped(const std::string& path) const {
    return std::ranges::any_of(search_.skipped, [&](const auto& folder) { return is_within(path, folder); });
  }

  bool add_file(const std::string& path) {
    const auto stamp = stamp_of(path);
    if (stamp && note(path, {Kind::file, *stamp})) {
      if (++files_ > search_.limits.files) {
        throw TooLarge("more than " + std::to_string(search_.limits.files) + " Python files");
      }
      if ((bytes_ += stamp->size) > search_.limits.bytes) {
        throw TooLarge("more than " + std::to_string(search_.limits.bytes >> 20) + " MiB of Python files");
      }
    }
    return stamp.has_value();
  }

  // The links on the way are listed, so that pointing one elsewhere later changes nothing.
  std::optional<std::string> resolve_and_note(const std::string& path) {
    return resolve(path, [&](const std::string& step) {
      auto target = read_link(step);
      if (target && !is_within(step, "/proc")) {  // those differ between processes
        note(step, {.kind = Kind::link, .target = *target});
      }
      return target;
    });
  }

  // Returns whether the path is new.
  bool note(const std::string& path, const Found& found) {
    const bool is_new = listing_.insert_or_assign(path, found).second;
    std::string above = parent_of(path);
    while (listing_.emplace(above, Found{complete_.contains(above) ? Kind::folder : Kind::passage}).second) {
      above = parent_of(above);
    }
    return is_new;
  }

  const Search& search_;
  std::deque<Visit> visits_;  // a deque never moves its elements
  std::set<std::string> seen_;
  std::set<std::string> complete_;
  Listing listing_;
  std::uint64_t files_ = 0;
  std::uint64_t folders_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace

Listing find_source(const Search& search) { return Walk(search).run(); }

}  // namespace instep::source
