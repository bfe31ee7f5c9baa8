#include "instep/step/shelf.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace instep::step {
namespace {

// A record's bytes are each part's length, and then the parts.
struct Place {
  std::uint64_t version;  // odd while the record is written
  Point point;
  std::uint64_t step_count, at_vote, parts, offset, bytes, room;
};
constexpr std::size_t kVotePlace = 2;
constexpr std::size_t kPage = 4096;

template <typename Value>
bool read_at(int descriptor, Value* values, std::size_t count, std::size_t offset) {
  auto* next = reinterpret_cast<char*>(values);
  for (std::size_t left = count * sizeof(Value); left > 0;) {
    const ssize_t bytes = pread(descriptor, next, left, static_cast<off_t>(offset));
    if (bytes <= 0) {
      return false;
    }
    next += bytes;
    offset += bytes;
    left -= bytes;
  }
  return true;
}

std::optional<OwnRecord> read_place(int descriptor, std::size_t index) {
  Place place{};
  if (!read_at(descriptor, &place, 1, index * sizeof(Place)) || place.version == 0 ||
      place.version % 2 != 0) {
    return std::nullopt;
  }
  std::string bytes(place.bytes, '\0');
  Place after{};
  if (!read_at(descriptor, bytes.data(), bytes.size(), place.offset) ||
      !read_at(descriptor, &after, 1, index * sizeof(Place)) ||
      std::memcmp(&after, &place, sizeof(place)) != 0) {
    return std::nullopt;
  }
  OwnRecord record{place.point, place.step_count, place.at_vote != 0};
  for (std::size_t part = 0, at = place.parts * sizeof(std::uint64_t); part < place.parts; ++part) {
    std::uint64_t length = 0;
    std::memcpy(&length, bytes.data() + part * sizeof(length), sizeof(length));
    record.parts.push_back(bytes.substr(std::exchange(at, at + length), length));
  }
  return record;
}

std::optional<std::size_t> record_for(const std::vector<OwnRecord>& records, Point point,
                                      std::uint64_t step_count) {
  auto found = std::ranges::find_if(records, [&](const OwnRecord& record) {
    return !record.at_vote && record.point == point && record.step_count == step_count;
  });
  if (found == records.end()) {
    found = std::ranges::find_if(records, [&](const OwnRecord& record) {
      return record.at_vote && record.point + 1 == point && record.step_count + 1 == step_count;
    });
  }
  return found == records.end() ? std::nullopt : std::optional<std::size_t>(found - records.begin());
}

}  // namespace

Shelf::Shelf(std::size_t places)
    : memory_(os::checked(memfd_create("instep-shelf", MFD_CLOEXEC), "make shared memory")) {
  grow(places * sizeof(Place) / kPage * kPage + kPage);
}

Shelf::~Shelf() { munmap(data_, size_); }

void Shelf::grow(std::size_t bytes) {
  os::checked(ftruncate(memory_.get(), static_cast<off_t>(size_ + bytes)), "grow shared memory");
  void* data = data_ == nullptr ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_.get(), 0)
                                : mremap(data_, size_, size_ + bytes, MREMAP_MAYMOVE);
  os::checked(data == MAP_FAILED ? -1 : 0, "map shared memory");
  data_ = static_cast<char*>(data);
  size_ += bytes;
}

std::size_t Shelf::place_for(Point point, bool at_vote) { return at_vote ? kVotePlace : point % 2; }

void Shelf::put_in(std::size_t index, Point point, std::uint64_t step_count, bool at_vote,
                   std::span<const std::string_view> parts, std::uint64_t repeated) {
  std::size_t bytes = parts.size() * sizeof(std::uint64_t);
  for (const std::string_view part : parts) {
    bytes += part.size();
  }
  Place place = reinterpret_cast<Place*>(data_)[index];
  if (bytes > place.room || parts.size() != place.parts) {
    repeated = 0;
  }
  if (bytes > place.room) {
    place.offset = size_;
    place.room = (bytes + bytes / 2) / kPage * kPage + kPage;
    grow(place.room);
  }
  Place& shown = reinterpret_cast<Place*>(data_)[index];
  const std::atomic_ref version(shown.version);
  // Both exchanges keep the record's bytes between them, for a reader and for a kill.
  version.fetch_add(1, std::memory_order_seq_cst);
  char* next = data_ + place.offset + parts.size() * sizeof(std::uint64_t);
  auto* lengths = reinterpret_cast<std::uint64_t*>(data_ + place.offset);
  for (std::size_t part = 0; part < parts.size(); ++part, repeated >>= 1) {
    if (std::exchange(lengths[part], parts[part].size()) != parts[part].size()) {
      repeated = 0;  // the later ones move
    }
    if (repeated % 2 == 0) {
      std::ranges::copy(parts[part], next);
    }
    next += parts[part].size();
  }
  shown = {place.version + 1, point,        step_count, at_vote ? 1U : 0U,
           parts.size(),      place.offset, bytes,      place.room};
  version.fetch_add(1, std::memory_order_seq_cst);
}

std::vector<OwnRecord> Shelf::read_places(int descriptor, std::size_t first, std::size_t count) {
  std::vector<OwnRecord> records;
  for (std::size_t index = first; index < first + count; ++index) {
    if (auto record = read_place(descriptor, index)) {
      records.push_back(std::move(*record));
    }
  }
  return records;
}

std::optional<Recovery> plan_recovery(std::span<const std::vector<OwnRecord>> ranks,
                                      std::uint64_t step_count) {
  std::optional<Recovery> best;
  for (const std::vector<OwnRecord>& reached : ranks) {
    for (const OwnRecord& candidate : reached) {
      if (candidate.at_vote || candidate.step_count != step_count ||
          (best && candidate.point <= best->point)) {
        continue;
      }
      Recovery recovery{candidate.point};
      for (const std::vector<OwnRecord>& records : ranks) {
        if (const auto index = record_for(records, candidate.point, step_count)) {
          recovery.records.push_back(*index);
        }
      }
      if (recovery.records.size() == ranks.size()) {
        best = std::move(recovery);
      }
    }
  }
  return best;
}

}  // namespace instep::step
