#include "instep/supervisor/output/relay.hpp"

#include <fcntl.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "instep/supervisor/output/channel.hpp"
#include "instep/supervisor/output/source.hpp"
#include "instep/supervisor/output/thread.hpp"

namespace instep::supervisor {
namespace {

int milliseconds_until(os::Time deadline) {
  if (deadline == os::kNever) {
    return -1;
  }
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - os::Clock::now());
  return std::max(0, static_cast<int>(left.count()));
}

}  // namespace

// Nothing that can block happens under its lock. So a caller may itself take in what the ranks have
// written, which fixes the place of its text among theirs at the moment of the call.
class Relay::State {
 public:
  State(int console_out, int console_err, bool one_console)
      : err_("stderr", console_err, doorbell_),
        own_out_(one_console ? nullptr
                             : std::make_unique<output::Console>("stdout", console_out, doorbell_)) {
    control(EPOLL_CTL_ADD, doorbell_->descriptor());
    reader_ = output::start_thread([this] { read_until_stopped(); });
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    change([this] { stopping_ = true; });
    reader_.join();
  }

  os::Descriptor open(Stream stream, OutputRoute route) {
    output::Console& console = stream == Stream::err ? err_ : out();
    auto channel = output::open_channel(route.console ? console.terminal() : -1);
    const int number = channel.relay_end.get();
    Entry entry{{std::move(channel.relay_end), channel.is_terminal, std::move(route), console, files_},
                stream};
    change([&] {
      entry.source.divert(diverted_ && stream == Stream::err);
      control(EPOLL_CTL_ADD, number);
      entries_.emplace(number, std::move(entry));
    });
    return std::move(channel.rank_end);
  }

  void say(const std::string& text) {
    change([&] {
      for (auto& [number, entry] : entries_) {
        if (entry.source.shows_on(err_)) {
          entry.source.catch_up(os::Clock::now());
        }
      }
      err_.say(text);
    });
  }

  void divert_errors(bool on) {
    change([&] {
      diverted_ = on;
      for (auto& [number, entry] : entries_) {
        if (entry.stream == Stream::err) {
          entry.source.catch_up(os::Clock::now());
          entry.source.divert(on);
        }
      }
    });
  }

  void finish() {
    change([this] {
      for (auto& [number, entry] : entries_) {
        entry.source.catch_up(os::Clock::now());
        entry.source.end();
      }
    });
    for (output::Sink* sink : sinks_) {
      sink->settle();
      change([this] { pass_notices(); });
    }
  }

  [[nodiscard]] std::uint64_t dropped_bytes() const {
    std::uint64_t total = 0;
    for (const output::Sink* sink : sinks_) {
      total += sink->dropped_bytes();
    }
    return total;
  }

 private:
  struct Entry {
    output::Source source;
    Stream stream;
    bool polled = true;
  };

  output::Console& out() { return own_out_ ? *own_out_ : err_; }

  // Stderr is last, since the others' notices go to it.
  std::vector<output::Sink*> list_sinks() {
    if (own_out_) {
      return {&files_, &own_out_->sink(), &err_.sink()};
    }
    return {&files_, &err_.sink()};
  }

  // Without the turnstile, a reader under a flood could take the lock again and again before a caller woke.
  std::unique_lock<std::mutex> take_turn() {
    const std::lock_guard next(turnstile_);
    return std::unique_lock(mutex_);
  }

  template <typename Change>
  void change(Change apply) {
    const auto lock = take_turn();
    apply();
    doorbell_->ring();
  }

  void control(int operation, int descriptor) {
    epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
    os::checked(::epoll_ctl(epoll_.get(), operation, descriptor, &event), "epoll_ctl");
  }

  void pass_notices() {
    for (output::Sink* sink : sinks_) {
      if (const auto notice = sink->take_notice()) {
        err_.say(*notice);
      }
    }
  }

  // Streams are held back only between rounds, so that each gets its share of a slow sink.
  os::Time end_round(os::Time now) {
    os::Time next = os::kNever;
    for (auto& [number, entry] : entries_) {
      const bool held_back = entry.source.held_back();
      if (!held_back) {
        next = std::min(next, entry.source.expire(now));
      }
      const bool wanted = !held_back && !entry.source.ended();
      if (std::exchange(entry.polled, wanted) != wanted) {
        control(wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, number);
      }
    }
    std::erase_if(entries_, [](const auto& item) { return item.second.source.ended(); });
    pass_notices();
    for (output::Sink* sink : sinks_) {
      next = std::min(next, sink->observe(now));
    }
    return next;
  }

  void read_until_stopped() {
    std::array<epoll_event, 64> events{};
    for (os::Time next = os::kNever;;) {
      const int ready = ::epoll_wait(epoll_.get(), events.data(), events.size(), milliseconds_until(next));
      const auto lock = take_turn();
      if (stopping_) {
        return;
      }
      const os::Time now = os::Clock::now();
      for (int index = 0; index < ready; ++index) {
        if (const int number = events[index].data.fd; number == doorbell_->descriptor()) {
          doorbell_->clear();
        } else {
          entries_.at(number).source.read(now);
        }
      }
      next = end_round(now);
    }
  }

  const std::shared_ptr<const output::Doorbell> doorbell_ = std::make_shared<output::Doorbell>();
  output::Console err_;
  const std::unique_ptr<output::Console> own_out_;
  output::Sink files_{"the disk that holds the log files", {}, doorbell_};
  const std::vector<output::Sink*> sinks_ = list_sinks();
  const os::Descriptor epoll_{os::checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")};

  std::mutex turnstile_;
  std::mutex mutex_;
  std::map<int, Entry> entries_;  // by descriptor; only the reader removes them
  bool diverted_ = false;
  bool stopping_ = false;
  std::thread reader_;
};

Relay::Relay(int console_out, int console_err) {
  // The number of a closed console would go to the relay's first descriptor, and the text with it.
  const auto if_open = [](int console) { return ::fcntl(console, F_GETFD) >= 0 ? console : -1; };
  state_ = std::make_shared<State>(if_open(console_out), if_open(console_err),
                                   output::same_console(console_out, console_err));
}

Relay::~Relay() { finish(); }

os::Descriptor Relay::open(Stream stream, OutputRoute route) {
  return state_->open(stream, std::move(route));
}

void Relay::say(std::string text) { state_->say(text); }

void Relay::divert_errors(bool on) { state_->divert_errors(on); }

void Relay::finish() { state_->finish(); }

std::uint64_t Relay::dropped_bytes() const { return state_->dropped_bytes(); }

}  // namespace instep::supervisor
