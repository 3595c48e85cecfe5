#include "generate/step_runner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cache/recurrent_slots.h"
#include "ops/head.h"

namespace ferrule {
namespace {

using kernel::kCacheBlockTokens;
using Piece = StepRunner::Piece;
using Wanted = StepRunner::Wanted;

constexpr int64_t kAlternatives = kernel::SampleTokens::kMaxAlternatives;
// Prompts are scored in the room that a step's logits have, but at least this many rows share one read of the head.
constexpr int64_t kFewestScoredRows = 32;

Tensor as_type(Tensor words, DType dtype) {
  words.dtype = dtype;
  return words;
}

// Rows of a plain struct.
template <class Row>
Tensor as_rows_of(const Tensor& words) {
  constexpr int64_t kBytes = sizeof(Row);
  return {words.data, DType::U8, static_cast<int64_t>(words.bytes()) / kBytes, kBytes, kBytes};
}

// Lists that go to the device in one upload.
class WordPack {
 public:
  WordPack(Context& context, int64_t capacity) : context_(context), all_(context.lasting(DType::I32, 1, capacity)) {}

  // Zeros, to be padded through the pointer before the next call.
  std::pair<Tensor, int32_t*> add(int64_t count) {
    const int64_t first = round_up<int64_t>(std::ssize(words_), kAlignment);
    words_.resize(static_cast<size_t>(first + count));
    return {all_.col_range(first, count), words_.data() + first};
  }
  void upload() { context_.stream().upload(all_.col_range(0, std::ssize(words_)), words_.data()); }

  static constexpr int64_t kAlignment = 4;

 private:
  Context& context_;
  Tensor all_;
  std::vector<int32_t> words_;
};

Tensor add_block_table(WordPack& pack, std::span<const Piece> pieces, size_t group, int64_t context) {
  const int64_t width = ceil_div(context, kCacheBlockTokens);
  const auto [table, entries] = pack.add(std::ssize(pieces) * width);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].tables.empty()) continue;  // in a dry run
    const auto& [blocks, first] = pieces[i].tables[group];
    const auto end = std::min<int64_t>(std::ssize(blocks), width);
    if (first < end) std::copy(blocks.begin() + first, blocks.begin() + end, entries + i * width + first);
  }
  return table.reshaped(std::ssize(pieces), width);
}

Tensor add_slots(WordPack& pack, std::span<const Piece> pieces, int32_t StepRunner::Recurrence::* which) {
  const auto [list, slots] = pack.add(std::ssize(pieces));
  for (size_t i = 0; i < pieces.size(); ++i) slots[i] = pieces[i].recurrence.*which;
  return list;
}

void add_group(PagedLayout& layout, WordPack& pack, const KvCache& cache, std::span<const Piece> pieces,
               int64_t context) {
  PagedLayout::Group group{.max_context = context};
  if (!layout.groups.empty()) group.first_row = layout.groups.back().first_row + layout.groups.back().rows;
  const auto [offsets, offset] = pack.add(std::ssize(pieces) + 1);
  for (size_t i = 0; i < pieces.size(); ++i) {
    group.rows += std::ssize(pieces[i].tokens);
    group.max_queries = std::max<int64_t>(group.max_queries, std::ssize(pieces[i].tokens));
    offset[i + 1] = static_cast<int32_t>(group.rows);
  }
  group.offsets = offsets;
  std::vector<Tensor> tables(cache.groups().size());
  for (size_t index = 0; index < tables.size(); ++index) {
    if (cache.groups()[index].is_recurrent()) {
      group.state_sources = add_slots(pack, pieces, &StepRunner::Recurrence::source);
      group.state_targets = add_slots(pack, pieces, &StepRunner::Recurrence::target);
    } else {
      tables[index] = add_block_table(pack, pieces, index, context);
    }
  }
  for (const size_t index : cache.groups_of_states()) group.block_tables.push_back(tables[index]);
  layout.groups.push_back(std::move(group));
}

// Enough for the lists of any step.
int64_t most_input_words(const GenerationPlan& plan, std::span<const StateGroup> groups) {
  constexpr int64_t kSettingWords = sizeof(kernel::RowSampling) / sizeof(int32_t);
  int64_t piece_words = 1;
  int64_t waves = 1;
  for (const StateGroup& group : groups) {
    piece_words += group.is_recurrent() ? 2 : ceil_div(plan.context, kCacheBlockTokens);
    if (group.is_recurrent()) waves = RecurrentSlots::kMostSegments;
  }
  const int64_t lists = 4 + (waves + 1) * (std::ssize(groups) + 2);
  return 2 * plan.step_tokens + plan.sequences * (1 + kSettingWords + waves * piece_words) +
         lists * (1 + WordPack::kAlignment);
}

int64_t reach_of(std::span<const Piece> pieces) {
  int64_t reach = 0;
  for (const Piece& piece : pieces) reach = std::max<int64_t>(reach, piece.position + std::ssize(piece.tokens));
  return reach;
}

std::vector<PromptScorer::Target> targets_of(std::span<const Piece> pieces) {
  std::vector<PromptScorer::Target> targets;
  int64_t row = 0;
  for (const Piece& piece : pieces) {
    const auto& [first, count, last_successor, top_count] = piece.scored;
    for (int64_t i = first; i < first + count; ++i) {
      const int32_t successor = i + 1 < first + count ? piece.tokens[i + 1] : last_successor;
      targets.push_back({static_cast<int32_t>(row + i), successor, top_count});
    }
    row += std::ssize(piece.tokens);
  }
  return targets;
}

std::vector<float> unit_vector(const std::byte* values, DType dtype, int64_t size) {
  std::vector<float> vector(static_cast<size_t>(size));
  convert_floats(values, dtype, vector.data(), DType::F32, vector.size());
  const double length = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
  for (float& value : vector) value = static_cast<float>(value / std::max(length, 1e-12));
  return vector;
}

}  // namespace

struct StepRunner::Inputs {
  Tensor ids, positions;
  PagedLayout layout;
  Tensor picked_rows;  // those that draw, then those that are embedded; absent if all rows draw
  Tensor settings, adjustments, masks;
  int64_t padding = 0;
};

StepRunner::StepRunner(Context& context, const Model& model, DType dtype, const GenerationPlan& plan)
    : context_(context),
      model_(model),
      dtype_(dtype),
      plan_(plan),
      cache_(context, model.states_of(model.kept()), plan.cache_type(dtype),
             plan.stage_groups(model.states(), model.states_of(model.kept()), dtype),
             context.stream().captures() && plan.sequences > 1),
      adapters_(context, model, dtype, plan.adapter_slots, plan.adapter_rank),
      scorer_(context, model, std::max(plan.sequences, kFewestScoredRows)) {
  for (const StateGroup& group : cache_.groups()) padding_tables_.push_back({{static_cast<int32_t>(group.blocks)}});
}

size_t StepRunner::adjustment_room() const {
  constexpr size_t kUsualCount = 4096;
  const size_t most = std::min<size_t>(model_.vocab_size(), plan_.context + GenerationRequest::kMaxBiases);
  return most + (plan_.sequences - 1) * std::min(most, kUsualCount);
}

int64_t StepRunner::sequence_bucket(int64_t sequences) const {
  const int64_t bucket = sequences <= 8 ? static_cast<int64_t>(std::bit_ceil<uint64_t>(sequences))
                                        : round_up<int64_t>(sequences, sequences <= 64 ? 8 : 32);
  return std::min(bucket, plan_.sequences);
}

// A lone sequence has its keys split by the context's size, so it gets finer steps.
int64_t StepRunner::context_bucket(int64_t sequences, int64_t context) const {
  int64_t bucket = sequences == 1 ? 256 : 2048;
  while (bucket < context) bucket *= sequences == 1 ? 2 : 8;
  return std::min(bucket, plan_.context);
}

size_t StepRunner::dry_run() {
  const std::vector<int32_t> zeros(static_cast<size_t>(plan_.step_tokens));
  const bool counting = context_.workspace().counting();
  const Wanted wanted = model_.has_head() ? Wanted::Token : Wanted::Embedding;
  const auto go_through = [&](int64_t decoding, int64_t prefilling, int64_t context, std::optional<int64_t> slot) {
    std::vector<Piece> pieces(decoding + prefilling, {std::span(zeros).first(1), context - 1, {}, slot, wanted});
    int64_t extra = plan_.step_tokens - std::ssize(pieces);
    for (Piece& piece : std::span(pieces).last(prefilling)) {
      // Each leaves a second token for those after it.
      const int64_t length = std::min(context, 1 + extra - (&pieces.back() - &piece));
      piece.tokens = std::span(zeros).first(length);
      piece.position = context - length;
      if (plan_.scores_prompts) piece.scored = {.count = length, .top_count = kAlternatives};
      extra -= length - 1;
    }
    launch(pieces, {.rows = std::vector<kernel::RowSampling>(model_.has_head() ? pieces.size() : 0)});
  };

  context_.stream().set_dry_run(true);
  const auto largest_adapter = adapters_.count() > 0 ? std::optional<int64_t>(0) : std::nullopt;
  if (counting) {
    go_through(0, plan_.sequences, plan_.context, largest_adapter);
    go_through(plan_.sequences - 1, 1, plan_.context, largest_adapter);
    go_through(plan_.sequences, 0, plan_.context, largest_adapter);
  }
  size_t graphs = 0;
  for (int64_t count = 1; count <= plan_.sequences && context_.stream().captures() && model_.has_head(); ++count) {
    count = sequence_bucket(count);
    for (int64_t context = 1; context <= plan_.context; ++context, ++graphs) {
      const bool likely = count == 1 || context == 1;
      context = context_bucket(count, context);
      if (likely && !counting) go_through(count, 0, context, std::nullopt);
    }
  }
  context_.stream().set_dry_run(false);
  return adapters_.count() > 0 ? Stream::kMaxGraphs : std::min(graphs, Stream::kMaxGraphs);
}

StepRunner::Inputs StepRunner::upload_inputs(std::span<const Piece> given, const Draws& draws, bool as_graph) {
  Inputs inputs;
  std::vector<Piece> all(given.begin(), given.end());
  // Graphs come in a few sizes. Padding rows all write to each group's extra block, which nothing reads.
  constexpr int32_t kPaddingToken = 0;
  const int32_t slot = padding_tables_.empty() ? 0 : padding_tables_.back().blocks.front();
  if (as_graph) inputs.padding = sequence_bucket(std::ssize(given)) - std::ssize(given);
  all.resize(all.size() + inputs.padding,
             {{&kPaddingToken, 1}, 0, padding_tables_, {}, Wanted::Token, {}, {slot, slot}});
  const auto decoding = std::span(all).first(std::ranges::count_if(all, &Piece::decodes));
  const auto prefilling = std::span(all).subspan(decoding.size());

  WordPack pack(context_, most_input_words(plan_, cache_.groups()));
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<int32_t> picked;
  std::vector<int32_t> embedded;
  for (const Piece& piece : all) {
    ids.insert(ids.end(), piece.tokens.begin(), piece.tokens.end());
    for (int64_t i = 0; i < std::ssize(piece.tokens); ++i)
      positions.push_back(static_cast<int32_t>(piece.position + i));
    if (piece.wanted != Wanted::Nothing)
      (piece.wanted == Wanted::Token ? picked : embedded).push_back(static_cast<int32_t>(ids.size() - 1));
  }
  std::vector<kernel::RowSampling> settings = draws.rows;
  settings.resize(picked.size());
  picked.insert(picked.end(), embedded.begin(), embedded.end());

  const auto add = [&](const auto& list) {
    const auto bytes = std::as_bytes(std::span(list));
    const auto [tensor, words] = pack.add(static_cast<int64_t>(bytes.size() / sizeof(int32_t)));
    std::ranges::copy(bytes, reinterpret_cast<std::byte*>(words));
    return tensor;
  };
  inputs.ids = add(ids);
  inputs.positions = add(positions);
  inputs.settings = as_rows_of<kernel::RowSampling>(add(settings));
  if (!prefilling.empty()) inputs.picked_rows = add(picked);
  inputs.layout.caches = cache_.tensors();
  if (!decoding.empty()) {
    const int64_t reach = reach_of(decoding);
    add_group(inputs.layout, pack, cache_, decoding, as_graph ? context_bucket(std::ssize(decoding), reach) : reach);
  }
  for (auto rest = prefilling; !rest.empty();) {
    const auto wave = rest.first(std::ranges::count_if(
        rest, [&](const Piece& piece) { return piece.recurrence.wave == rest.front().recurrence.wave; }));
    add_group(inputs.layout, pack, cache_, wave, reach_of(wave));
    rest = rest.subspan(wave.size());
  }
  pack.upload();

  const int64_t mask_words = ceil_div<int64_t>(model_.vocab_size(), 32);
  inputs.adjustments =
      context_.lasting(DType::U8, static_cast<int64_t>(adjustment_room()), sizeof(kernel::LogitAdjustment));
  inputs.masks = context_.lasting(DType::U32, plan_.sequences, mask_words);
  if (!draws.adjustments.empty())
    context_.stream().upload(inputs.adjustments.row_range(0, std::ssize(draws.adjustments)), draws.adjustments.data());
  if (!draws.masks.empty())
    context_.stream().upload(inputs.masks.row_range(0, std::ssize(draws.masks) / mask_words), draws.masks.data());
  return inputs;
}

void StepRunner::set_adapted_rows(std::span<const Piece> pieces, int64_t padding) {
  std::vector<AdaptedRows>& ranges = context_.adapted_rows;
  int64_t row = 0;
  std::optional<int64_t> previous;
  for (const Piece& piece : pieces) {
    if (piece.adapter_slot && piece.adapter_slot != previous)
      ranges.push_back({row, 0, adapters_.weights(*piece.adapter_slot)});
    if (piece.adapter_slot) ranges.back().count += std::ssize(piece.tokens);
    row += std::ssize(piece.tokens);
    previous = piece.adapter_slot;
  }
  if (previous) ranges.back().count += padding;
}

void StepRunner::launch(std::span<const Piece> pieces, const Draws& draws, const Border* handed) {
  // How the rows of several adapters are divided changes too often for graphs.
  const bool as_graph = context_.stream().captures() && std::ranges::all_of(pieces, [&](const Piece& piece) {
                          return piece.decodes() && piece.adapter_slot == pieces.front().adapter_slot;
                        });
  context_.begin_pass();
  const Inputs inputs = upload_inputs(pieces, draws, as_graph);
  set_adapted_rows(pieces, inputs.padding);
  const Batch batch{inputs.ids, inputs.positions, &inputs.layout};
  const auto [first, end] = model_.kept();
  Bundle state = first == 0 ? model_.embed(context_, batch) : take_over(handed, inputs.ids.cols, inputs.padding);
  state = model_.run_layers(context_, batch, std::move(state), first, end);
  if (end == model_.layer_count()) {
    const Tensor hidden = model_.finish(context_, state).value;
    scorer_.launch(hidden, targets_of(pieces));
    draw(hidden, inputs, draws);
  } else {
    leaving_.clear();
    for (const BorderPart& part : model_.border_before(end, dtype_)) {
      const Tensor& value = state[leaving_.size()].value;
      leaving_.push_back(value && part.cols > 0 ? value.row_range(0, value.rows - inputs.padding) : Tensor{});
    }
  }
  if (as_graph) context_.stream().flush_as_graph();
  context_.stream().flush();
}

// A dry run is handed nothing, and has every part.
Bundle StepRunner::take_over(const Border* handed, int64_t rows, int64_t padding) {
  const std::vector<BorderPart> parts = model_.border_before(model_.kept().first, dtype_);
  Bundle state(parts.size());
  std::vector<Tensor> targets;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].cols == 0 || (handed != nullptr && !handed->has(i))) continue;
    state[i].value = context_.lasting(parts[i].dtype, rows, parts[i].cols);
    targets.push_back(state[i].value.row_range(0, rows - padding));
    const Tensor padded = state[i].value.row_range(rows - padding, padding);
    if (padding > 0) context_.stream().upload(padded, std::string(padded.bytes(), '\0').data());
  }
  if (handed != nullptr) handed->take(context_.stream(), targets);
  return state;
}

void StepRunner::draw(Tensor hidden, const Inputs& inputs, const Draws& draws) {
  if (inputs.picked_rows) {
    const Tensor picked = context_.lasting(hidden.dtype, inputs.picked_rows.cols, hidden.cols);
    if (picked.rows > 0)
      context_.launch(kernel::GatherRows{.table = hidden, .indices = inputs.picked_rows, .out = picked});
    hidden = picked;
  }
  const int64_t drawing = inputs.settings.rows;
  if (drawing > 0) sample(hidden.row_range(0, drawing), inputs);
  embedded_ = hidden.row_range(drawing, hidden.rows - drawing);
  top_counts_.clear();
  for (const kernel::RowSampling& row : draws.rows) top_counts_.push_back(row.top_count);
}

void StepRunner::sample(const Tensor& hidden, const Inputs& inputs) {
  const int64_t rows = hidden.rows;
  drawn_ = context_.lasting(DType::I32, 2, rows);
  top_ = context_.lasting(DType::I32, 2 * rows, kAlternatives);
  context_.launch(kernel::SampleTokens{.logits = ops::logits(context_, hidden, model_.head()),
                                       .settings = inputs.settings,
                                       .adjustments = inputs.adjustments,
                                       .masks = inputs.masks,
                                       .tokens = drawn_.row_range(0, 1),
                                       .log_probs = as_type(drawn_.row_range(1, 1), DType::F32),
                                       .top_tokens = top_.row_range(0, rows),
                                       .top_log_probs = as_type(top_.row_range(rows, rows), DType::F32)});
}

StepRunner::Results StepRunner::collect() {
  const auto download = [&](const Tensor& source, bool needed) {
    std::vector<int32_t> words(needed ? ceil_div(source.bytes(), sizeof(int32_t)) : 0);
    if (needed) context_.stream().download(words.data(), source);
    return words;
  };
  const auto scored = [](const std::vector<int32_t>& words, size_t index) {
    return ScoredToken{words[index], std::bit_cast<float>(words[words.size() / 2 + index])};
  };
  const auto drawn = download(drawn_, !top_counts_.empty());
  const auto top = download(top_, std::ranges::any_of(top_counts_, [](int32_t count) { return count > 0; }));
  const auto hidden = download(embedded_, embedded_.rows > 0);
  // Else steps that draw nothing would pile up on the device, ahead of any request that comes meanwhile.
  context_.workspace().device().synchronize();

  Results results{.scores = scorer_.collect()};
  for (size_t row = 0; row < top_counts_.size(); ++row) {
    results.tokens.push_back(scored(drawn, row));
    std::vector<ScoredToken>& alternatives = results.alternatives.emplace_back();
    for (int32_t i = 0; i < top_counts_[row]; ++i) alternatives.push_back(scored(top, row * kAlternatives + i));
  }
  for (int64_t row = 0; row < embedded_.rows; ++row) {
    const std::byte* values = std::as_bytes(std::span(hidden)).data() + embedded_.row_range(0, row).bytes();
    results.embeddings.push_back(unit_vector(values, embedded_.dtype, embedded_.cols));
  }
  return results;
}

}  // namespace ferrule
