#include "generate/scheduler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/error.h"
#include "core/progress.h"

namespace ferrule {
namespace {

using Wanted = StepRunner::Wanted;

// On a CPU a larger chunk is hardly faster, and would keep the answers beside it waiting for seconds.
constexpr int64_t kCpuChunkBesideAnswers = 256;
// A pipeline idles while it fills and drains, so prompts are cut into this many chunks for each stage, but none too
// small for its device.
constexpr int64_t kChunksPerStage = 8;
constexpr int64_t kSmallestCpuChunk = 192;
constexpr int64_t kSmallestGpuChunk = 512;
// Saving a block drains a pipeline, so a busy one does so only after this many steps.
constexpr uint64_t kStepsBetweenSaves = 64;

constexpr const char* kNotFinite =
    "the model's output is not finite. Its weights hold NaN or infinity, or they overflow this dtype: try --dtype "
    "bfloat16 or float32";

StepRunner::Piece piece_of(const LiveSequence& sequence, int64_t position, int64_t count) {
  const CachedTokens& cached = sequence.cached;
  StepRunner::Piece piece{std::span(cached.tokens).subspan(position, count), position, cached.tables,
                          sequence.adapter_slot};
  if (position + count == std::ssize(cached.tokens) && !sequence.ending)
    piece.wanted = sequence.request.embed ? Wanted::Embedding : Wanted::Token;
  const int64_t first = std::max(position, cached.needed_from);
  if (const int64_t end = std::min(position + count, sequence.prompt_length - 1); first < end)
    piece.scored = {first - position, end - first, cached.tokens[end], sequence.sampler.top_count()};
  return piece;
}

// Prompts that others may wait for. They are found by the block that each computes next, since comparing every two of
// a thousand prompts would keep the device waiting at each step.
class Leaders {
 public:
  void add(CachedTokens& leader) {
    const auto next = static_cast<size_t>(leader.computed / kernel::kCacheBlockTokens + 1);
    if (next < leader.keys.size()) by_next_block_[next][leader.keys[next]].push_back(&leader);
  }

  // Whether the follower is to wait for one of them. The furthest are asked first.
  bool lead(const CachedTokens& follower, const PrefixCache& cache) const {
    for (const auto& [next, by_key] : std::views::reverse(by_next_block_)) {
      const auto alike = next < follower.keys.size() ? by_key.find(follower.keys[next]) : by_key.end();
      const auto leads = [&](CachedTokens* leader) { return cache.await(follower, *leader); };
      if (alike != by_key.end() && std::ranges::any_of(alike->second, leads)) return true;
    }
    return false;
  }

 private:
  std::map<size_t, std::unordered_map<BlockKey, std::vector<CachedTokens*>, BlockKey::Hash>> by_next_block_;
};

}  // namespace

Scheduler::Scheduler(Context& context, const Model& model, DType dtype, const GenerationPlan& plan,
                     const SchedulerOptions& options)
    : model_(model),
      plan_(plan),
      on_host_(!context.workspace().device().info().accelerator),
      root_(BlockKey().then_text(format_text("{} {} {}", options.identity, on_host_, plan.quantize_cache))),
      pipeline_(context, model, dtype, plan, options.stages),
      cache_(context.workspace().device(), pipeline_, options.prefix_cache) {
  pipeline_.own_stage().adapters().on_open = options.check_adapter;
  // Where several stages cache the same state, the layout of a saved block depends on how the layers are split.
  if (!std::ranges::equal(pipeline_.groups(), plan.groups(model.states(), dtype), {}, &StateGroup::block_bytes,
                          &StateGroup::block_bytes)) {
    for (const LayerSpan& layers : options.stages.layers) root_ = root_.then_text(format_text("stage {}", layers.end));
  }
}

void Scheduler::forget_cache() {
  root_ = root_.then_text("changed");
  cache_.forget();
}

void Scheduler::add(uint64_t id, GenerationRequest request) {
  if (queue_.find(id) != nullptr) throw InputError("request {} was given twice", id);
  if (!model_.has_head() && !request.embed)
    throw InputError("this model has no output head, so it only gives embeddings");
  if (request.score_prompt && !plan_.scores_prompts)
    throw InputError("this job has no memory planned for the log-probabilities of a prompt");
  auto sequence = std::make_unique<LiveSequence>(id, std::move(request), model_.vocab_size(), plan_.context);
  if (sequence->ending && !sequence->scoring()) {
    updates_.push_back({.request = id, .ending = sequence->ending});
    return;
  }
  if (!sequence->request.adapter.empty())
    sequence->adapter = pipeline_.own_stage().adapters().open(sequence->request.adapter);
  sequence->cached.keys = {root_.then_text(sequence->adapter ? sequence->adapter->identity : "")};
  queue_.add(std::move(sequence));
}

void Scheduler::cancel(uint64_t id) {
  std::erase_if(updates_, [id](const Update& update) { return update.request == id; });
  LiveSequence* sequence = queue_.find(id);
  if (sequence == nullptr) return;
  release(*sequence);
  queue_.remove(*sequence);
}

std::vector<Update> Scheduler::step() {
  const bool launched = in_flight_.size() < most_in_flight() && launch();
  const bool may_launch_more = launched && in_flight_.size() < most_in_flight();
  if (!in_flight_.empty() && (!may_launch_more || pipeline_.has_results())) collect();
  if (in_flight_.empty() || ++steps_ % kStepsBetweenSaves == 0) cache_.save_some(!has_requests());
  if (!on_host_ && in_flight_.empty()) launch();
  note_progress();
  return std::exchange(updates_, {});
}

std::vector<uint64_t> Scheduler::running() const {
  std::vector<uint64_t> ids;
  for (const LiveSequence* sequence : queue_.running()) ids.push_back(sequence->id);
  return ids;
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats stats = stats_;
  stats.running = std::ssize(queue_.running());
  stats.waiting = std::ssize(queue_) - stats.running;
  cache_.report(stats);
  return stats;
}

// The cache holds a whole context, so the oldest always gets its block.
void Scheduler::make_room() {
  for (size_t next = 0; next < queue_.running().size();) {
    if (cache_.grow(queue_.running()[next]->cached)) {
      ++next;
    } else {
      preempt(*queue_.running().back());
    }
  }
}

// No sequence passes the one whose turn it is, so that small requests cannot starve a large one.
void Scheduler::admit() {
  while (LiveSequence* sequence = queue_.next()) {
    try {
      while (const std::optional<Lack> lack = try_start(*sequence)) {
        if (!displace_for(*sequence, *lack)) return;
      }
    } catch (const InputError& error) {
      end(*sequence, Ending::Refused, {.error = error.what()});
    }
  }
}

// Throws InputError for an adapter with bad values.
std::optional<Scheduler::Lack> Scheduler::try_start(LiveSequence& sequence) {
  const int64_t running = std::ssize(queue_.running());
  if (running == plan_.sequences) return Lack::Room;
  if (sequence.adapter) {
    sequence.adapter_slot = pipeline_.own_stage().adapters().hold(sequence.adapter);
    if (!sequence.adapter_slot) return Lack::AdapterSlot;
  }
  // One that was preempted leaves the others room to grow, or it would soon be preempted again.
  if (!cache_.admit(sequence.cached, sequence.preempted ? running : 0)) {
    release_adapter(sequence);
    return Lack::Room;
  }
  if (!sequence.preempted) sequence.reused_tokens = sequence.cached.computed;
  queue_.start(sequence);
  return std::nullopt;
}

bool Scheduler::displace_for(const LiveSequence& waiting, Lack lack) {
  for (LiveSequence* running : std::views::reverse(queue_.running())) {
    if ((lack == Lack::AdapterSlot && !running->adapter_slot) || !queue_.must_yield(*running, waiting)) continue;
    preempt(*running);
    return true;
  }
  return false;
}

void Scheduler::preempt(LiveSequence& sequence) {
  cache_.pause(sequence.cached);
  release(sequence);
  queue_.preempt(sequence);
  ++stats_.preemptions;
}

size_t Scheduler::answering() const {
  return std::ranges::count_if(queue_.running(),
                               [](const LiveSequence* sequence) { return sequence->cached.remaining() <= 1; });
}

// One step for each stage. A spare one evens out the pace of prompts, but would cut answers into smaller batches.
size_t Scheduler::most_in_flight() const {
  const size_t stages = pipeline_.stage_count();
  return stages > 1 && answering() == 0 ? stages + 1 : stages;
}

int64_t Scheduler::prompt_budget(const std::vector<LiveSequence*>& prefilling, int64_t decoding) const {
  int64_t budget = plan_.step_tokens - decoding;
  if (on_host_ && decoding > 0) budget = std::min(budget, kCpuChunkBesideAnswers);
  const auto stages = static_cast<int64_t>(pipeline_.stage_count());
  if (stages == 1) return budget;
  int64_t tokens = 0;
  for (const LiveSequence* sequence : prefilling)
    tokens += std::ssize(sequence->cached.tokens) - sequence->reused_tokens;
  const int64_t chunk = round_up(ceil_div(tokens, kChunksPerStage * stages), kernel::kCacheBlockTokens);
  return std::min(budget, std::max(chunk, on_host_ ? kSmallestCpuChunk : kSmallestGpuChunk));
}

std::vector<Scheduler::Chunk> Scheduler::schedule() {
  // Answers go in one batch for each stage, so that all stages have work.
  const size_t stages = pipeline_.stage_count();
  const size_t batch_size = stages > 1 ? ceil_div(answering(), stages) : SIZE_MAX;
  std::vector<LiveSequence*> decoding;
  std::vector<LiveSequence*> prefilling;
  size_t adjustments = 0;
  for (LiveSequence* sequence : queue_.running()) {
    CachedTokens& cached = sequence->cached;
    if (cached.remaining() == 0 || (cached.remaining() == 1 && decoding.size() >= batch_size)) continue;
    if (adjustments + sequence->sampler.adjustment_count() > pipeline_.own_stage().adjustment_room()) continue;
    adjustments += sequence->sampler.adjustment_count();
    if (cached.remaining() > 1) {
      const int64_t before = cached.computed;
      const bool ready = cache_.reuse(cached);
      if (!sequence->preempted)
        sequence->reused_tokens = std::max<int64_t>(0, sequence->reused_tokens + cached.computed - before);
      if (!ready) continue;
    }
    (cached.remaining() > 1 ? prefilling : decoding).push_back(sequence);
  }
  std::vector<Chunk> chunks;
  for (LiveSequence* sequence : decoding) add_chunks(*sequence, 1, chunks);
  if (!prefilling.empty()) schedule_prefill(std::move(prefilling), chunks);
  return chunks;
}

// Returns how many of its tokens the cache has room for.
int64_t Scheduler::add_chunks(LiveSequence& sequence, int64_t most_tokens, std::vector<Chunk>& chunks) {
  int64_t position = sequence.cached.computed;
  int32_t wave = 0;
  for (const auto& [tokens, source, target] : cache_.prepare(sequence.cached, most_tokens)) {
    chunks.push_back({&sequence, piece_of(sequence, position, tokens)});
    chunks.back().piece.recurrence = {source, target, wave++};
    position += tokens;
  }
  return position - sequence.cached.computed;
}

void Scheduler::schedule_prefill(std::vector<LiveSequence*> prefilling, std::vector<Chunk>& chunks) {
  int64_t budget = prompt_budget(prefilling, std::ssize(chunks));
  // Of those that start alike, the one that is furthest computes that start for all.
  std::vector<LiveSequence*> by_progress = prefilling;
  std::ranges::stable_sort(by_progress, std::greater(), [](const LiveSequence* own) { return own->cached.computed; });
  Leaders leaders;
  std::set<const LiveSequence*> followers;
  for (LiveSequence* sequence : by_progress) {
    if (leaders.lead(sequence->cached, cache_)) {
      followers.insert(sequence);
    } else {
      leaders.add(sequence->cached);
    }
  }
  std::erase_if(prefilling, [&](const LiveSequence* sequence) { return followers.contains(sequence); });
  // Short prompts go first, so that a long one does not hold them up; but the oldest always gets somewhere. As in fair
  // queuing, a prompt counts as long as itself and the shorter ones of its group together.
  const LiveSequence* oldest = prefilling.front();
  int64_t reserved = std::min(oldest->cached.remaining(), ceil_div<int64_t>(budget, 4));
  std::ranges::stable_sort(prefilling, {}, [](const LiveSequence* sequence) { return sequence->cached.remaining(); });
  std::map<RequestQueue::GroupKey, int64_t> group_tokens;
  std::multimap<int64_t, LiveSequence*> line;
  for (LiveSequence* sequence : prefilling)
    line.emplace(group_tokens[RequestQueue::group_of(*sequence)] += sequence->cached.remaining(), sequence);
  for (const auto& [tokens, sequence] : line) {
    if (sequence == oldest) reserved = 0;
    const int64_t count = std::min(sequence->cached.remaining(), budget - reserved);
    if (count > 0) budget -= add_chunks(*sequence, count, chunks);
  }
}

bool Scheduler::launch() {
  make_room();
  admit();
  std::vector<Chunk> chunks = schedule();
  std::ranges::stable_sort(chunks, {}, [](const Chunk& chunk) {
    return std::tuple(!chunk.piece.decodes(), chunk.piece.recurrence.wave, chunk.piece.adapter_slot);
  });
  Draws draws;
  std::vector<std::pair<LiveSequence*, std::string>> refused;
  for (const auto& [sequence, piece] : chunks) {
    try {
      if (piece.wanted == Wanted::Token) sequence->sampler.prepare(draws);
    } catch (const Error& error) {
      refused.emplace_back(sequence, error.what());
    }
  }
  for (const auto& refusal : refused) {
    std::erase_if(chunks, [&](const Chunk& chunk) { return chunk.sequence == refusal.first; });
    end(*refusal.first, Ending::Refused, {.error = refusal.second});
  }
  if (chunks.empty()) return false;

  std::vector<StepRunner::Piece> pieces;
  for (const Chunk& chunk : chunks) pieces.push_back(chunk.piece);
  pipeline_.launch(pieces, draws);
  auto& [drawing, embedding, scoring, score_counts] = in_flight_.emplace_back();
  for (const auto& [sequence, piece] : chunks) {
    const int64_t count = std::ssize(piece.tokens);
    if (count > 1 || piece.position < sequence->prompt_length) stats_.prefilled_tokens += count;
    if (piece.wanted != Wanted::Nothing) (piece.wanted == Wanted::Token ? drawing : embedding).push_back(sequence);
    if (piece.scored.count == 0) continue;
    scoring.push_back(sequence);
    score_counts.push_back(piece.scored.count);
  }
  // A sequence's last piece is in its latest wave.
  for (const auto& [sequence, piece] : std::views::reverse(chunks)) {
    const int64_t end = piece.position + std::ssize(piece.tokens);
    if (end <= sequence->cached.computed) continue;
    cache_.advance(sequence->cached, end - sequence->cached.computed);
    // No token is a draft, so each is final at once. The device works in order, so a later step may read its state.
    cache_.commit(sequence->cached, end);
  }
  return true;
}

void Scheduler::collect() {
  StepRunner::Results results = pipeline_.collect();
  // It stays listed meanwhile, so that a sequence that ends is struck from all its lists.
  const auto& [drawing, embedding, scoring, score_counts] = in_flight_.front();
  for (size_t index = 0, first = 0; index < scoring.size(); first += score_counts[index++]) {
    if (scoring[index] != nullptr)
      take_scores(*scoring[index], std::span(results.scores).subspan(first, score_counts[index]));
  }
  for (size_t row = 0; row < drawing.size(); ++row) {
    if (drawing[row] == nullptr) continue;
    take_token(*drawing[row], {.token = results.tokens[row], .alternatives = std::move(results.alternatives[row])});
  }
  for (size_t row = 0; row < embedding.size(); ++row) {
    if (embedding[row] == nullptr) continue;
    if (std::ranges::all_of(results.embeddings[row], [](float value) { return std::isfinite(value); })) {
      end(*embedding[row], Ending::Embedded, {.embedding = std::move(results.embeddings[row])});
    } else {
      end(*embedding[row], Ending::Failed, {.error = kNotFinite});
    }
  }
  in_flight_.pop_front();
}

void Scheduler::take_scores(LiveSequence& sequence, std::span<PromptScore> scores) {
  if (!std::ranges::all_of(scores, [](const PromptScore& score) { return std::isfinite(score.token.log_prob); }))
    return end(sequence, Ending::Failed, {.error = kNotFinite});
  sequence.count_scores(std::ssize(scores));
  post(sequence, {.prompt_scores = {std::move_iterator(scores.begin()), std::move_iterator(scores.end())}});
  if (sequence.ending && !sequence.scoring()) end(sequence, *sequence.ending);
}

void Scheduler::take_token(LiveSequence& sequence, Update update) {
  const auto [token, log_prob] = *update.token;
  if (std::isinf(log_prob) && sequence.request.grammar)
    return end(sequence, Ending::Refused, {.error = "no token can continue the format that was asked for"});
  if (!std::isfinite(log_prob)) return end(sequence, Ending::Failed, {.error = kNotFinite});
  try {
    sequence.append(token);
  } catch (const Error& error) {
    return end(sequence, Ending::Refused, {.error = error.what()});
  }
  ++stats_.generated_tokens;
  if (sequence.ending) return end(sequence, *sequence.ending, std::move(update));
  post(sequence, std::move(update));
}

void Scheduler::post(const LiveSequence& sequence, Update update) {
  update.request = sequence.id;
  update.cached_tokens = std::min(sequence.reused_tokens, sequence.prompt_length);
  updates_.push_back(std::move(update));
}

void Scheduler::release(LiveSequence& sequence) {
  for (StepInFlight& step : in_flight_) {
    std::ranges::replace(step.drawing, &sequence, nullptr);
    std::ranges::replace(step.embedding, &sequence, nullptr);
    std::ranges::replace(step.scoring, &sequence, nullptr);
  }
  cache_.release(sequence.cached);
  release_adapter(sequence);
}

void Scheduler::release_adapter(LiveSequence& sequence) {
  if (const auto slot = std::exchange(sequence.adapter_slot, std::nullopt))
    pipeline_.own_stage().adapters().release(*slot);
}

void Scheduler::end(LiveSequence& sequence, Ending ending, Update update) {
  update.ending = ending;
  post(sequence, std::move(update));
  release(sequence);
  queue_.remove(sequence);
}

}  // namespace ferrule
