#include "instep/judge/hints.hpp"

namespace instep::judge {
namespace {

using journal::Op;
using journal::Origin;

std::string ordinal(std::uint32_t number) {
  constexpr std::array kEndings{"th", "st", "nd", "rd"};
  const bool regular = number % 100 / 10 == 1 || number % 10 > 3;
  return std::to_string(number) + kEndings.at(regular ? 0 : number % 10);
}

std::string sentence(std::string text) {
  text[0] = static_cast<char>(std::toupper(text[0]));
  return text;
}

Origin origin_of(const Camp& camp) { return camp.entry->record.origin; }

bool in_forward(const Camp& camp) {
  return origin_of(camp) == Origin::ddp_buffers || origin_of(camp) == Origin::ddp_buckets;
}

// What it takes to use a feature that hides its calls.
std::string_view rule_of(Origin origin) {
  switch (origin) {
    case Origin::checkpoint:
      return "Saving, loading and gathering a state dict communicate. Every rank must make the call, even if "
             "only one writes.";
    case Origin::evaluation:
      return "The trainer's evaluation communicates. Every rank must run it, with as many batches as the "
             "others.";
    case Origin::metric:
      return "Every rank must sync the same metrics in the same order, even if only one logs them.";
    case Origin::dtensor:
      return "DTensors communicate, in operators and in full_tensor(). Every rank of the mesh must run them, "
             "even if only one uses the result.";
    case Origin::fsdp:
      return "FSDP communicates in each forward and backward pass. Every rank must run the same ones, "
             "also to evaluate.";
    case Origin::pipeline:
      return "All stages of a pipeline must step equally often, with one schedule and one number of "
             "microbatches.";
    default:
      return "";
  }
}

std::string all_must_make(Op op) {
  return "Every rank must make this " + std::string(name_of(op)) +
         ", even for a metric that only one rank logs";
}

// Such as "Rank 0 is in its 10th backward pass; rank 1 ran 9".
std::string count_passes(const std::vector<Rank>& ahead, std::uint32_t pass,
                         const std::vector<Rank>& behind) {
  return sentence(agree(ahead, "is in its ", "are in their ")) + ordinal(pass) + " backward pass; " +
         name_ranks(behind) + " ran " + std::to_string(pass - 1);
}

std::string against_gradients(const Camp& gradients, const Camp& other) {
  const std::uint32_t pass = gradients.entry->record.backward_passes;
  if (other.entry->record.backward_passes == pass) {
    return sentence(name_ranks(other.ranks)) +
           " left this backward pass with gradients still to come, as unused parameters do.\n"
           "If the model has branches, pass find_unused_parameters=True to DDP.";
  }
  // Counts that are further apart were never meant to agree, as with models in groups of their own.
  if (other.entry->record.backward_passes + 1 != pass) {
    return "";
  }
  const std::string passes = count_passes(gradients.ranks, pass, other.ranks);
  if (in_forward(other)) {
    return passes +
           " and started another forward pass.\nUnder DDP, no rank may skip a backward pass or run a forward "
           "pass alone. To let it, use job.step() and job.once() of an instep.Job.";
  }
  if (!rule_of(origin_of(other)).empty()) {
    return passes + ", so it skipped one, has fewer batches, or is alone in this call.";
  }
  const Op op = other.entry->record.call.op;
  if (op == Op::barrier || op == Op::monitored_barrier) {
    return passes +
           ", so it skipped one, has fewer batches, or is alone in calling this barrier.\n"
           "To let a rank skip a batch, or have fewer, put the step inside `with job.step():`.";
  }
  return passes + ".\n" + all_must_make(op) + ", and after the same number of backward passes.";
}

std::string for_one_operation(const journal::Call& first, const journal::Call& second) {
  const std::string op(name_of(first.op));
  if (first.root != second.root) {
    return "Every rank must name the same root rank in one " + op + ".";
  }
  if (first.reduce != second.reduce) {
    return "Every rank must use the same reduce op in one " + op + ".";
  }
  if (first.dtype != second.dtype) {
    return "The tensors of one " + op + " must have the same dtype on every rank.";
  }
  return "The tensors of one " + op + " must have the same numbers of elements on every rank.";
}

std::string for_pair(const Scene& scene, const Camp& first, const Camp& second) {
  if (origin_of(first) == Origin::join || origin_of(second) == Origin::join) {
    return "A rank that has joined stands in only for the models that it joined with.\n"
           "Put all DDP models in one `Join([...])`, and let no rank skip a backward pass inside it.";
  }
  if (origin_of(first) == Origin::ddp_setup) {
    return origin_of(second) == Origin::ddp_setup
               ? "The ranks' models differ. DDP needs the same parameters and buffers on every rank."
               : "Every rank must wrap the same models in DDP, in the same order.";
  }
  if (origin_of(first) == Origin::ddp_gradients) {
    return origin_of(second) == Origin::ddp_gradients
               ? "The ranks reduce different gradients: their models differ, or they run backward through "
                 "different models."
               : against_gradients(first, second);
  }
  if (in_forward(first) && (origin_of(second) == Origin::user || origin_of(second) >= Origin::objects)) {
    const Op op = second.entry->record.call.op;
    const bool may_be_metric = origin_of(second) <= Origin::objects && op != Op::barrier;
    return sentence(agree(first.ranks, "runs", "run")) +
           " a forward pass through DDP, which communicates, and " + agree(second.ranks, "does", "do") +
           " not.\nTo evaluate on one rank, call `model.module(...)`. In training, every rank needs the same "
           "number of batches." +
           (may_be_metric ? "\n" + all_must_make(op) + "." : "");
  }
  const journal::Record& one = first.entry->record;
  const journal::Record& other = second.entry->record;
  // On different lines they are most likely different calls that happen to be of one kind.
  const RankLine here = scene.line_at(first.entry->rank, "", one.site);
  const RankLine there = scene.line_at(second.entry->rank, "", other.site);
  const bool same_call = one.call.op == other.call.op && !here.file.empty() && here.file == there.file &&
                         here.line == there.line;
  return same_call && one.origin == other.origin &&
                 (one.origin == Origin::user || one.origin > Origin::objects)
             ? for_one_operation(one.call, other.call)
             : "";
}

std::string for_any_pair(const Scene& scene, const std::vector<Camp>& camps) {
  for (const Camp& first : camps) {
    for (const Camp& second : camps) {
      if (std::string hint = &first == &second ? "" : for_pair(scene, first, second); !hint.empty()) {
        return hint;
      }
    }
  }
  return "";
}

}  // namespace

std::string with_rules(std::string hint, const std::set<Origin>& origins) {
  for (const Origin origin : origins) {
    if (const std::string_view rule = rule_of(origin); !rule.empty()) {
      hint.append(hint.empty() ? "" : "\n").append(rule);
    }
  }
  return hint;
}

std::string hint_for_mismatch(const Scene& scene, const std::vector<Camp>& camps) {
  std::set<Origin> origins;
  std::ranges::transform(camps, std::inserter(origins, origins.end()), origin_of);
  return with_rules(for_any_pair(scene, camps), origins);
}

std::string hint_for_absence(int size, int joined, int spare) {
  if (joined + spare >= size) {
    return "";
  }
  const int started = joined + spare;
  return "The world size is " + std::to_string(size) + ", but this command runs only " +
         std::to_string(started) + (started == 1 ? " process" : " processes") +
         " that could join.\nMake world_size the number of ranks that you start.";
}

std::string hint_for_departure(const Scene& scene, const Need& need, const std::vector<Rank>& gone) {
  if (need.entry == nullptr) {
    return "";
  }
  if (need.entry->record.origin != Origin::ddp_gradients) {
    return std::string(rule_of(need.entry->record.origin));
  }
  const std::uint32_t pass = need.entry->record.backward_passes;
  if (std::ranges::any_of(gone,
                          [&](Rank rank) { return scene.ledger.rank(rank).backward_passes + 1 != pass; })) {
    return "";
  }
  return count_passes({need.rank}, pass, gone) +
         ", so it stopped early or has fewer batches.\n"
         "To let a rank stop the job, or have fewer batches, use job.stop() and job.batches() of an "
         "instep.Job.";
}

}  // namespace instep::judge
