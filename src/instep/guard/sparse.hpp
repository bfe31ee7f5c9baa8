// Sparse all_reduce: each rank's entries travel as bytes, and every rank sums them in rank order.
#pragma once

#include <vector>

#include "instep/guard/torch_versions.hpp"

namespace instep::guard {

at::Tensor pack_sparse(const at::Tensor& tensor);
void sum_sparse_into(const at::Tensor& tensor, std::vector<std::vector<std::byte>>& packed);

}  // namespace instep::guard
