// Times MPI_Allreduce, in place and out of place.
#include <mpi.h>

#include "timing.hpp"

namespace {

struct World {
  static void sum(std::span<float> input, std::span<float> output) {
    const void* source = input.data() == output.data() ? MPI_IN_PLACE : input.data();
    MPI_Allreduce(source, output.data(), static_cast<int>(output.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }

  static double slowest(double seconds) {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
  }
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    const instep::bench::Options options({argv, static_cast<std::size_t>(argc)});
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    World world;
    for (const bool in_place : {true, false}) {
      instep::bench::time_all_sizes(world, rank, options, in_place);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
