#include "instep/journal/call.hpp"

#include <array>

namespace instep::journal {
namespace {

enum class Size : std::uint8_t {
  none,
  elements,  // dtype, count and reduce op agree, since the data is interpreted
  bytes,     // the data is only moved
  splits,    // as `bytes` where both sides are even; `balance` checks the rest
  fits,      // the receiver's buffer may be larger than the message
};

struct Rule {
  std::string_view name;
  Size size;
  std::string_view root;  // the word before the root, for calls that have one
};

constexpr auto kRules = std::to_array<Rule>({
    {"barrier", Size::none, ""},
    {"monitored_barrier", Size::none, ""},
    {"broadcast", Size::bytes, "from"},
    {"all_reduce", Size::elements, ""},
    {"sparse all_reduce", Size::elements, ""},
    {"reduce", Size::elements, "to"},
    {"all_gather", Size::bytes, ""},
    {"gather", Size::bytes, "to"},
    {"scatter", Size::bytes, "from"},
    {"reduce_scatter", Size::elements, ""},
    {"all_to_all", Size::splits, ""},
    {"send", Size::fits, "to"},
    {"recv", Size::fits, "from"},
    {"init_process_group", Size::none, ""},
    {"new_group", Size::none, ""},
    {"instep.Job", Size::none, ""},
    {"job.epochs", Size::none, ""},
    {"job.batches", Size::none, ""},
    {"first batch", Size::none, ""},
    {"next batch", Size::none, ""},
    {"filler's exchange", Size::none, ""},
    {"agreement on the step", Size::none, ""},
    {"job.save", Size::none, ""},
    {"job.once", Size::none, ""},
    {"job.evaluate", Size::none, ""},
    {"job.metrics", Size::none, ""},
});
static_assert(kRules.size() == static_cast<std::size_t>(Op::job_metrics) + 1);

const Rule& rule_for(Op op) { return kRules[static_cast<std::size_t>(op) % kRules.size()]; }

bool sizes_agree(const Call& first, const Call& second) {
  switch (rule_for(first.op).size) {
    case Size::none:
      return true;
    case Size::elements:
      return first == second;
    case Size::bytes:
      return first.bytes() == second.bytes() && first.uneven == second.uneven && first.parts == second.parts;
    case Size::splits:
      return first.uneven || second.uneven || first.bytes() == second.bytes();
    case Size::fits:
      return first.bytes() <= second.bytes();
  }
  return false;
}

}  // namespace

Agreement compare(const Call& first, const Call& second) {
  const bool paired = first.op == Op::send ? second.op == Op::recv  //
                                           : first.op == second.op && first.root == second.root;
  if (!paired || !sizes_agree(first, second)) {
    return Agreement::mismatch;
  }
  const bool moves_data = first.count != 0 && second.count != 0;
  return first.dtype != second.dtype && moves_data ? Agreement::other_dtype : Agreement::same;
}

std::uint64_t fingerprint(const Call& call) {
  const Size size = rule_for(call.op).size;
  std::uint64_t all = digest(static_cast<std::uint64_t>(call.op), static_cast<std::uint64_t>(call.root));
  if (size == Size::elements || size == Size::bytes) {
    all = digest(digest(all, call.bytes()), call.parts);
  }
  if (size == Size::elements) {
    all =
        digest(digest(all, static_cast<std::uint64_t>(call.dtype)), static_cast<std::uint64_t>(call.reduce));
  }
  return all;
}

// The finalizer of SplitMix64, which spreads every input bit over the result.
std::uint64_t digest(std::uint64_t seed, std::uint64_t value) {
  std::uint64_t bits = (seed * 31 + value + 1) * 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

std::uint64_t balance(Rank rank, std::span<const std::uint64_t> sent,
                      std::span<const std::uint64_t> expected) {
  const auto self = static_cast<std::uint64_t>(rank);
  std::uint64_t sum = 0;
  for (std::uint64_t peer = 0; peer < sent.size(); ++peer) {
    sum += digest(digest(digest(0, self), peer), sent[peer]);
    sum -= digest(digest(digest(0, peer), self), expected[peer]);
  }
  return sum;
}

std::string_view name_of(const Op& op) { return rule_for(op).name; }

std::string describe(const Call& call, Rank root) {
  const Rule& rule = rule_for(call.op);
  std::string text(rule.name);
  if (rule.size != Size::none) {
    text.append(" ").append(name_of(call.dtype)).append("[" + std::to_string(call.count) + "]");
  }
  if (call.uneven) {
    text += " in uneven parts";
  }
  if (call.reduce != ReduceOp::none && call.reduce != ReduceOp::sum) {
    text.append(" ").append(name_of(call.reduce));
  }
  if (!rule.root.empty()) {
    text.append(" ").append(rule.root).append(root == kAnyRank ? " any rank"
                                                               : " rank " + std::to_string(root));
  }
  if (call.point_to_point() && static_cast<std::int32_t>(call.parts) != 0) {
    text += ", tag " + std::to_string(static_cast<std::int32_t>(call.parts));
  }
  return text;
}

}  // namespace instep::journal
