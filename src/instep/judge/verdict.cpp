#include "instep/judge/verdict.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <sstream>

namespace instep::judge {
namespace {

constexpr std::size_t kMaxRows = 12;
constexpr std::size_t kMaxHintLines = 6;

struct Row {
  const RankLine* line;
  std::vector<Rank> ranks;
  std::vector<std::string> hosts;
  std::array<std::string, 4> cells;
};

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80U; }

std::size_t width_of(const std::string& text) { return std::ranges::count_if(text, starts_character); }

// The bytes of the character that the text starts with, or 0 if that is not UTF-8.
std::size_t character_size(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    return 1;
  }
  const auto size = static_cast<std::size_t>(std::countl_one(lead));
  if (lead < 0xC2 || lead > 0xF4 || size > text.size() ||
      std::ranges::any_of(text.substr(1, size - 1), starts_character)) {
    return 0;
  }
  // Overlong forms, surrogates and what lies beyond Unicode.
  const auto next = static_cast<unsigned char>(text[1]);
  const bool forbidden = (lead == 0xE0 && next < 0xA0) || (lead == 0xED && next >= 0xA0) ||
                         (lead == 0xF0 && next < 0x90) || (lead == 0xF4 && next >= 0x90);
  return forbidden ? 0 : size;
}

// Terminals also obey U+0080 to U+009F.
bool is_control(std::string_view character) {
  const auto lead = static_cast<unsigned char>(character[0]);
  return lead < 0x20 || lead == 0x7F || (lead == 0xC2 && static_cast<unsigned char>(character[1]) < 0xA0);
}

// Like ranks share a row. If there are too many rows, the culprits' stay.
std::vector<Row> rows_of(const Verdict& verdict, std::size_t& ranks_left_out) {
  std::vector<Row> rows;
  for (const RankLine& line : verdict.ranks) {
    const auto like = std::ranges::find_if(rows, [&](const Row& row) {
      return row.line->doing == line.doing && row.line->file == line.file && row.line->line == line.line;
    });
    Row& row = like == rows.end() ? rows.emplace_back(Row{&line}) : *like;
    row.ranks.push_back(line.rank);
    if (!line.host.empty() && (row.hosts.empty() || row.hosts.back() != line.host)) {
      row.hosts.push_back(line.host);
    }
  }
  if (rows.size() > kMaxRows) {
    std::stable_partition(rows.begin(), rows.end(), [&](const Row& row) {
      return std::ranges::any_of(
          row.ranks, [&](Rank rank) { return std::ranges::binary_search(verdict.culprits, rank); });
    });
    for (; rows.size() > kMaxRows; rows.pop_back()) {
      ranks_left_out += rows.back().ranks.size();
    }
  }
  return rows;
}

std::string table_of(const Verdict& verdict, const SourceLookup& source) {
  std::size_t left_out = 0;
  std::vector<Row> rows = rows_of(verdict, left_out);
  std::array<std::size_t, 4> widths{};
  for (Row& row : rows) {
    row.cells = {name_ranks(row.ranks), printable(row.line->doing, 90)};
    if (!row.hosts.empty()) {
      row.cells[0] += " on " + printable(name_some(row.hosts, 2), 150);
    }
    if (!row.line->file.empty()) {
      const auto [file, text] = source(row.line->file, row.line->line);
      row.cells[2] = printable(file, 200) + ":" + std::to_string(row.line->line);
      row.cells[3] = printable(text, 70);
    }
    std::ranges::transform(row.cells, widths, widths.begin(), [](const std::string& cell, std::size_t width) {
      return std::max(width, width_of(cell));
    });
  }
  std::string table;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      table += "  " + row.cells[column] + std::string(widths[column] - width_of(row.cells[column]), ' ');
    }
    table.erase(table.find_last_not_of(' ') + 1);
    table += '\n';
  }
  return left_out == 0 ? table : table + "  and " + std::to_string(left_out) + " more ranks\n";
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"mismatch", "left", "exception", "killed", "stalled", "absent", "unreachable"});
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string describe(Duration duration) {
  const auto seconds = std::chrono::round<std::chrono::seconds>(duration).count();
  return seconds < 120 ? std::to_string(std::max<std::int64_t>(1, seconds)) + " s"
                       : std::to_string(seconds / 60) + " min";
}

std::string name_some(std::vector<std::string> names, std::size_t most) {
  if (const std::size_t count = names.size(); count > most) {
    names.resize(most);
    names.push_back(std::to_string(count - most) + " more");
  }
  std::string text;
  for (std::size_t index = 0; index < names.size(); ++index) {
    text += names[index];
    if (index + 1 < names.size()) {
      text += index + 2 == names.size() ? " and " : ", ";
    }
  }
  return text;
}

std::string name_ranks(const std::vector<Rank>& ranks) {
  constexpr std::size_t kMaxItems = 5;
  std::vector<std::string> items;
  for (std::size_t first = 0; first < ranks.size();) {
    if (items.size() == kMaxItems) {
      items.push_back(std::to_string(ranks.size() - first) + " more");
      break;
    }
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    last = last == first + 1 ? first : last;
    items.push_back(std::to_string(ranks[first]) + (last == first ? "" : "-" + std::to_string(ranks[last])));
    first = last + 1;
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + name_some(items, items.size());
}

std::string printable(std::string_view text, std::size_t width) {
  std::string safe;
  for (std::size_t characters = 0; !text.empty(); ++characters) {
    if (characters == width) {
      return safe + "...";
    }
    const std::size_t size = character_size(text);
    if (text[0] == '\t' || text[0] == '\n') {
      safe += ' ';
    } else {
      safe += size == 0 || is_control(text) ? "?" : text.substr(0, size);
    }
    text.remove_prefix(std::max<std::size_t>(size, 1));
  }
  return safe;
}

std::string format(const Verdict& verdict, const SourceLookup& source, const std::string& footer) {
  std::string text = "instep: " + printable(verdict.summary, 400) + "\n";
  text += verdict.ranks.empty() ? "" : "\n" + table_of(verdict, source);
  std::istringstream hint(verdict.hint);
  std::size_t lines = 0;
  for (std::string line; lines < kMaxHintLines && std::getline(hint, line); ++lines) {
    text += (lines == 0 ? "\n  " : "  ") + printable(line, 300) + "\n";
  }
  return footer.empty() ? text : text + "\n  " + printable(footer, 400) + "\n";
}

}  // namespace instep::judge
