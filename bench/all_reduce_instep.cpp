// Times instep's all-reduce between two forked processes. It is in place, as torch's is.
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "instep/collective/reductions.hpp"
#include "instep/collective/transport.hpp"
#include "timing.hpp"

namespace instep::bench {
namespace {

using journal::DType;
using journal::ReduceOp;

class World {
 public:
  World(const os::Descriptor& segment, int rank) : transport_(segment, rank) {}

  void sum(std::span<float> /*input*/, std::span<float> output) {
    all_reduce(std::as_writable_bytes(output), output.size(), DType::float32, ReduceOp::sum);
  }

  double slowest(double seconds) {
    all_reduce(std::as_writable_bytes(std::span(&seconds, 1)), 1, DType::float64, ReduceOp::max);
    return seconds;
  }

 private:
  // Each call is described, planned and compared anew, as it is for a call from torch.
  void all_reduce(collective::Output data, std::size_t count, DType dtype, ReduceOp op) {
    collective::AllReduce algorithm(transport_.place(), data, collective::Reducer(dtype, op));
    const std::array<collective::Algorithm*, 1> steps = {&algorithm};
    collective::Request request;
    request.call = {.op = journal::Op::all_reduce, .dtype = dtype, .reduce = op, .count = count};
    request.steps = steps;
    request.timeout = std::chrono::minutes(1);
    transport_.submit(request);
    transport_.wait(request);
    if (request.failure.cause) {
      throw std::runtime_error("the other rank is gone, or made another call");
    }
  }

  collective::Transport transport_;
};

bool run(const Options& options) {
  const os::Descriptor segment = collective::Segment::create(kRanks, /*crowded=*/false);
  const pid_t child = os::checked(fork(), "fork");
  const int rank = child == 0 ? 1 : 0;
  World world(segment, rank);
  time_all_sizes(world, rank, options, /*in_place=*/true);
  int status = 0;
  if (child != 0) {
    os::checked(waitpid(child, &status, 0), "waitpid");
  }
  return status == 0;
}

}  // namespace
}  // namespace instep::bench

int main(int argc, char** argv) {
  try {
    return instep::bench::run(instep::bench::Options({argv, static_cast<std::size_t>(argc)})) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
