// The rank's side of the loader: it hands out tasks, takes batches in their turn, and judges failures. Its
// caller starts and reaps the processes.
#pragma once

#include "instep/journal/frames.hpp"
#include "instep/loader/blame.hpp"
#include "instep/loader/layout.hpp"
#include "instep/loader/schedule.hpp"

namespace instep::loader {

struct Delivery {
  int worker = 0;
  std::int64_t number = 0;
  Message message;
};

struct Whereabouts {
  std::int64_t number = 0;    // of the batch that is awaited from the worker
  std::int64_t position = 0;  // of a sample, or a Stage
};

// One thread at a time may use it.
class Crew {
 public:
  // A timeout of zero is none.
  Crew(int workers, int depth, bool in_order, os::Duration timeout);

  // Makes the rings for a new process in that place, and sends it the place's tasks. The descriptors are
  // valid until `started`.
  Contract hire(int worker);
  void started(int worker);

  // Drops the tasks and batches of the pass before.
  void begin_pass(int turn);
  [[nodiscard]] bool has_vacancy() const { return schedule_.vacancy().has_value(); }
  void submit(std::int64_t number, std::string bytes);
  // Each worker ends once it has made its batches.
  void finish_tasks();
  void retire(int worker) { schedule_.retire(worker); }
  [[nodiscard]] const Schedule& schedule() const { return schedule_; }

  // The next batch, which stays the next.
  std::optional<Delivery> peek();
  // Nothing if no batch is awaited, and every so often, so that the caller can look after the workers.
  // While `sleep` runs, another thread may use the crew.
  using Sleep = void (*)(os::Bell&, os::Bell::Ticket, os::Time);
  std::optional<Delivery> take(Sleep sleep);

  // These are for a worker that has a task.
  bool has_delivered(int worker);
  [[nodiscard]] bool is_overdue(int worker) const;
  [[nodiscard]] Whereabouts whereabouts(int worker) const;
  [[nodiscard]] std::vector<journal::Frame> stack(int worker, pid_t pid) const;
  [[nodiscard]] std::string last_words(int worker) const;
  Culprit blame(int worker, Failure failure, std::int64_t position);
  void give_up_batch(int worker) { schedule_.finish(worker); }

  // Tells the workers to end.
  void dismiss();
  // For one that still runs: `close` then leaves its memory as it is.
  void abandon(int worker) const { link(worker).batches->abandon(); }
  // Frees all memory but that of batches in use.
  void close();

 private:
  struct Link {
    os::Descriptor desk_memory = os::create_shared_memory("instep-worker", sizeof(Desk));
    os::Mapping desk_mapping{desk_memory};
    Desk& desk = desk_mapping.at<Desk>(0);
    std::shared_ptr<Sender> tasks = std::make_shared<Sender>(Arena::create());
    std::shared_ptr<Receiver> batches = std::make_shared<Receiver>(Arena::create());
    std::deque<Message> arrived;
  };

  [[nodiscard]] Board& board() const { return board_.at<Board>(0); }
  [[nodiscard]] Link& link(int worker) const;
  void send(int worker, Task& task);
  std::optional<int> ready_worker();
  void unlink(int worker);
  void ring_all();

  os::Descriptor board_memory_ = os::create_shared_memory("instep-loader", sizeof(Board));
  os::Mapping board_{board_memory_};
  Schedule schedule_;
  os::Duration timeout_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Blame> blames_;
  os::Time next_look_;
};

}  // namespace instep::loader
