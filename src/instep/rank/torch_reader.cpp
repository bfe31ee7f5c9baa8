#include "instep/rank/torch_reader.hpp"

#include <atomic>

namespace instep::rank {
namespace {

std::atomic<const TorchReader*> torch_reader = nullptr;

}  // namespace

void TorchReader::install(const TorchReader& reader) { torch_reader = &reader; }

const TorchReader* TorchReader::installed() { return torch_reader; }

}  // namespace instep::rank
