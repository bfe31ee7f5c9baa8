#include "instep/step/page_news.hpp"

#include "instep/step/packing.hpp"

namespace instep::step {
namespace {

enum Flag : std::uint8_t { sealed = 1, voted = 2, spoiled = 4, lost = 8, asked = 16 };

// The new part of the log follows it.
struct Headline {
  Number step;
  Stance stance;
  Vote vote;
  std::uint8_t flags;

  [[nodiscard]] bool has(Flag flag) const { return (flags & flag) != 0; }
};

std::uint8_t flag_if(bool condition, Flag flag) { return condition ? flag : 0; }

}  // namespace

void Herald::begin(Number step) {
  step_ = step;
  log_bytes_ = 0;
  flags_ = 0;
}

std::optional<News> Herald::news(bool asks) {
  if (asks) {
    board_.ask_about(step_);
  }
  // The page comes first, so that a rank that has failed never seems sealed in a step that is not lost.
  const Page::View page = board_.page(rank_, step_).read(step_);
  // Once the others have the vote, they need not be told that it was asked for.
  const bool is_asked = step_ != 0 && board_.asked_about() == step_ && (flags_ & voted) == 0;
  const Headline head{
      step_, board_.stance(rank_), page.vote == nullptr ? Vote{} : *page.vote,
      static_cast<std::uint8_t>(flags_ | flag_if(page.sealed, sealed) | flag_if(page.vote != nullptr, voted) |
                                flag_if(page.spoiled, spoiled) | flag_if(is_asked || asks, asked) |
                                flag_if(board_.decision(step_) == Decision::lost, lost))};
  const bool page_is_due = head.flags != flags_ || (head.flags != 0 && page.log.size() > log_bytes_);
  const bool stance_is_due = head.stance != stance_ && stance_.point < board_.objected_at();
  if (!page_is_due && !stance_is_due) {
    return std::nullopt;
  }
  News news{.alarming = head.has(lost) || head.has(asked) || (stance_is_due && head.stance.objects)};
  pack(news.bytes, head);
  pack_string(news.bytes, page.log.substr(log_bytes_));
  log_bytes_ = page.log.size();
  flags_ = head.flags;
  stance_ = head.stance;
  return news;
}

bool take_in(Board board, Rank rank, std::string_view news) {
  Unpacker unpacker(news);
  const auto head = unpacker.take<Headline>();
  const bool objects = head.stance.objects && head.stance != board.stance(rank);
  board.take_stance(rank, head.stance);
  Page& page = board.page(rank, head.step);
  if (!page.shows(head.step)) {
    page.begin(head.step);
  }
  page.append({}, unpacker.take_string());
  if (head.has(spoiled)) {
    page.spoil();
  }
  if (head.has(lost)) {
    (void)board.decide(head.step, Decision::lost);
    page.note_warned();
  }
  if (head.has(sealed) && !page.read(head.step).sealed) {
    head.has(voted) ? page.seal(head.vote) : page.seal();
  }
  if (head.has(asked)) {
    board.ask_about(head.step);
  }
  return head.has(lost) || head.has(asked) || objects;
}

}  // namespace instep::step
