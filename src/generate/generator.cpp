#include "generate/generator.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "core/os.h"
#include "core/stopwatch.h"
#include "ops/head.h"

namespace ferrule {
namespace {

using End = Generation::End;

// Decode graphs are made for contexts of this size, then twice that, and so on.
constexpr int64_t kSmallestContextBucket = 256;

// Whether the last 32 tokens or more are one short pattern, at least four times over.
bool ends_in_a_loop(std::span<const int32_t> tokens) {
  for (size_t period = 1; period <= 64; ++period) {
    const size_t length = std::max<size_t>(32, 4 * period);
    if (length > tokens.size()) return false;
    if (std::ranges::equal(tokens.last(length).first(length - period), tokens.last(length - period))) return true;
  }
  return false;
}

std::optional<End> end_of(const GenerationRequest& request, std::span<const int32_t> tokens, int64_t context) {
  if (std::ranges::count(request.stop_ids, tokens.back()) > 0) return End::StopToken;
  if (std::ssize(tokens) >= request.max_tokens) return End::MaxTokens;
  if (std::ssize(request.prompt) + std::ssize(tokens) >= context) return End::ContextFull;
  if (request.stop_on_repetition && ends_in_a_loop(tokens)) return End::Repetition;
  if (os::stop_requested()) return End::Interrupted;
  return std::nullopt;
}

}  // namespace

double Generation::prefill_speed() const {
  return prefill_seconds > 0 ? static_cast<double>(prefilled) / prefill_seconds : 0;
}

double Generation::decode_speed() const {
  return tokens.size() > 1 ? static_cast<double>(tokens.size() - 1) / decode_seconds : 0;
}

Generator::Generator(Context& context, const Model& model, DType dtype, GenerationPlan plan)
    : context_(context),
      model_(model),
      plan_(plan),
      cache_(context.workspace(), dtype, model.state_widths(), plan.context) {}

void Generator::rehearse() {
  context_.stream().set_rehearsing(true);
  const std::vector<int32_t> tokens(static_cast<size_t>(std::min(plan_.prefill_chunk, plan_.context)));
  launch(tokens, plan_.context - std::ssize(tokens), true);
  for (int64_t bucket = kSmallestContextBucket; bucket / 2 < std::max(plan_.context, kSmallestContextBucket);
       bucket *= 2) {
    launch(std::span(tokens).first(1), std::min(bucket, plan_.context) - 1, true);
  }
  context_.stream().set_rehearsing(false);
}

Generation Generator::generate(const GenerationRequest& request, const std::function<void(int32_t)>& on_token) {
  const std::span<const int32_t> prompt = request.prompt;
  if (prompt.empty()) throw InputError("the prompt is empty");
  if (std::ssize(prompt) >= plan_.context) {
    throw InputError("the prompt has {} tokens, which leaves no room in a context of {}", prompt.size(), plan_.context);
  }
  for (const int32_t id : prompt) {
    if (id < 0 || id >= model_.vocab_size()) {
      throw InputError(
          "the prompt has token id {}, but the model's vocabulary has {} ids; the tokenizer does not "
          "belong to this model",
          id, model_.vocab_size());
    }
  }

  Generation generation;
  Stopwatch watch;
  // The prompt's last token always runs, for its logits.
  cached_.erase(std::ranges::mismatch(cached_, prompt.first(prompt.size() - 1)).in1, cached_.end());
  generation.prefilled = std::ssize(prompt) - std::ssize(cached_);
  Outputs outputs;
  while (cached_.size() < prompt.size()) {
    if (os::stop_requested()) return {.end = End::Interrupted};
    const auto rest = prompt.subspan(cached_.size());
    const auto chunk = rest.first(std::min(rest.size(), static_cast<size_t>(plan_.prefill_chunk)));
    outputs = append(chunk, chunk.size() == rest.size());
  }
  Sampler sampler(request.sampling, prompt);
  choose(outputs, sampler, generation);
  generation.prefill_seconds = watch.lap();

  while (true) {
    const std::optional<End> end = end_of(request, generation.tokens, plan_.context);
    // The device works on the next token while the caller handles this one.
    const bool overlap = !context_.workspace().device().info().host_memory;
    if (!end && overlap) outputs = append(std::span(generation.tokens).last(1), true);
    if (on_token && end != End::StopToken) on_token(generation.tokens.back());
    if (end) {
      generation.end = *end;
      break;
    }
    if (!overlap) outputs = append(std::span(generation.tokens).last(1), true);
    choose(outputs, sampler, generation);
  }
  generation.decode_seconds = watch.lap();
  return generation;
}

Generator::Outputs Generator::append(std::span<const int32_t> tokens, bool with_logits) {
  cache_.resize(blocks_, std::ssize(cached_) + std::ssize(tokens));
  const Outputs outputs = launch(tokens, std::ssize(cached_), with_logits);
  cached_.insert(cached_.end(), tokens.begin(), tokens.end());
  return outputs;
}

Generator::Outputs Generator::launch(std::span<const int32_t> tokens, int64_t first_position, bool with_logits) {
  const int64_t count = std::ssize(tokens);
  // One upload: ids, positions, the two offsets, and the blocks in use.
  std::vector<int32_t> words(tokens.begin(), tokens.end());
  words.resize(2 * tokens.size());
  std::iota(words.begin() + count, words.end(), static_cast<int32_t>(first_position));
  words.insert(words.end(), {0, static_cast<int32_t>(count)});
  words.insert(words.end(), blocks_.begin(), blocks_.end());

  context_.begin_pass();
  const Tensor inputs = context_.lasting(DType::I32, 1, 2 * count + 2 + cache_.block_count());
  context_.stream().upload(inputs.col_range(0, std::ssize(words)), words.data());
  const auto reach = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(first_position + count)));
  const PagedLayout layout{.caches = cache_.tensors(),
                           .offsets = inputs.col_range(2 * count, 2),
                           .block_table = inputs.col_range(2 * count + 2, cache_.block_count()),
                           .max_queries = count,
                           .max_context = std::min(std::max(reach, kSmallestContextBucket), plan_.context)};
  const Var hidden = model_.forward(context_, {inputs.col_range(0, count), inputs.col_range(count, count), &layout});

  Outputs outputs;
  if (with_logits) {
    outputs = {ops::logits(context_, hidden.value.row_range(count - 1, 1), model_.head()),
               context_.lasting(DType::I32, 1, 2)};
    Tensor log_prob = outputs.best.col_range(1, 1);
    log_prob.dtype = DType::F32;
    context_.launch(kernel::BestTokens{outputs.logits, outputs.best.col_range(0, 1), log_prob});
  }
  if (count == 1 && with_logits) context_.stream().flush_as_graph();
  context_.stream().flush();
  return outputs;
}

void Generator::choose(const Outputs& outputs, Sampler& sampler, Generation& generation) {
  struct {
    int32_t token = 0;
    float log_prob = 0;
  } choice;
  context_.stream().download(&choice, outputs.best);
  if (!std::isfinite(choice.log_prob)) {
    throw Error(
        "the model's output is not finite after {} tokens. Its weights hold NaN or infinity, or they overflow "
        "this dtype: try --dtype bfloat16 or float32",
        cached_.size());
  }
  if (!sampler.takes_best()) {
    logits_.resize(static_cast<size_t>(outputs.logits.cols));
    context_.stream().download(logits_.data(), outputs.logits);
    const float log_divisor = logits_[choice.token] - choice.log_prob;
    choice.token = sampler.draw(logits_);
    choice.log_prob = logits_[choice.token] - log_divisor;
  }
  generation.tokens.push_back(choice.token);
  generation.log_probs.push_back(choice.log_prob);
}

}  // namespace ferrule
