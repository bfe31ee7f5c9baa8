// Kernels that take one element at a time, and run on any processor.
#include "instep/collective/kernels/fold.hpp"

namespace instep::collective::kernels {
namespace {

struct Plain {
  static constexpr std::size_t kVectorBytes = 0;
};

}  // namespace

constinit const Table kPlain = TableOf<Plain>::make();

}  // namespace instep::collective::kernels
