#include "instep/guard/sparse.hpp"

#include <cstring>

namespace instep::guard {
namespace {

// The number of entries, then the values, then the indices, each starting at a multiple of 16 bytes.
constexpr std::int64_t kSparseAlignment = 16;

struct SparseViews {
  static std::int64_t value_bytes(const at::Tensor& like, std::int64_t entries) {
    const std::int64_t bytes =
        entries * c10::multiply_integers(like.sizes().slice(like.sparse_dim())) * like.element_size();
    return (bytes + kSparseAlignment - 1) / kSparseAlignment * kSparseAlignment;
  }

  SparseViews(const at::Tensor& like, std::byte* packed, std::int64_t entries) {
    std::vector<std::int64_t> shape = like.sizes().slice(like.sparse_dim()).vec();
    shape.insert(shape.begin(), entries);
    values = at::from_blob(packed + kSparseAlignment, shape, at::dtype(like.scalar_type()));
    indices = at::from_blob(packed + kSparseAlignment + value_bytes(like, entries),
                            {like.sparse_dim(), entries}, at::dtype(at::kLong));
  }

  at::Tensor values;
  at::Tensor indices;
};

}  // namespace

at::Tensor pack_sparse(const at::Tensor& tensor) {
  const PlainTensors plain;
  const at::Tensor coalesced = tensor.coalesce();
  const std::int64_t entries = coalesced._nnz();
  const auto index_bytes = static_cast<std::int64_t>(entries * tensor.sparse_dim() * sizeof(std::int64_t));
  at::Tensor packed = at::empty({kSparseAlignment + SparseViews::value_bytes(tensor, entries) + index_bytes},
                                at::dtype(at::kByte));
  std::memcpy(packed.data_ptr(), &entries, sizeof(entries));
  const SparseViews views(tensor, static_cast<std::byte*>(packed.data_ptr()), entries);
  views.values.copy_(coalesced.values());
  views.indices.copy_(coalesced.indices());
  return packed;
}

void sum_sparse_into(const at::Tensor& tensor, std::vector<std::vector<std::byte>>& packed) {
  const at::ScalarType wide =
      c10::isReducedFloatingType(tensor.scalar_type()) ? at::kFloat : tensor.scalar_type();
  at::Tensor sum;
  for (std::vector<std::byte>& bytes : packed) {
    std::int64_t entries = 0;
    std::memcpy(&entries, bytes.data(), sizeof(entries));
    const SparseViews views(tensor, bytes.data(), entries);
    const at::Tensor term = at::_sparse_coo_tensor_unsafe(views.indices, views.values.to(wide),
                                                          tensor.sizes(), tensor.options().dtype(wide), true);
    sum = sum.defined() ? sum + term : term;
  }
  tensor.copy_(sum.coalesce().to(tensor.scalar_type()));
}

}  // namespace instep::guard
