#include "placement/expert_placement.h"

#include <algorithm>

#include "core/quantize.h"

namespace ferrule {
namespace {

// Hands out one expert to each layer in turn.
template <class Layers, class Slots>
void share_out(Layers& layers, size_t room, Slots slots_of) {
  for (bool gave = true; gave;) {
    size_t round = 0;
    int64_t fewest_left = INT64_MAX;
    for (auto& layer : layers) {
      const int64_t* slots = slots_of(layer);
      if (slots == nullptr || *slots == layer.parameters.count()) continue;
      round += layer.parameters.bytes_each();
      fewest_left = std::min(fewest_left, layer.parameters.count() - *slots);
    }
    if (round == 0) return;
    const auto each = static_cast<int64_t>(std::clamp<size_t>(room / round, 1, fewest_left));
    gave = false;
    for (auto& layer : layers) {
      int64_t* slots = slots_of(layer);
      const size_t bytes = each * layer.parameters.bytes_each();
      if (slots == nullptr || *slots == layer.parameters.count() || bytes > room) continue;
      *slots += each;
      room -= bytes;
      gave = true;
    }
  }
}

}  // namespace

ExpertPlacement::ExpertPlacement(ModelSource& source, int threads) : source_(source), threads_(threads) {
  for (Parameter& parameter : source.model().parameters()) {
    const ExpertLayout& layout = parameter.expert_layout;
    if (layout.empty() || parameter.trained || !source.model().keeps(parameter)) continue;
    const auto index = static_cast<size_t>(layout.matrix);
    if (layout.is_bias) {
      layers_.back().parameters.biases.at(index) = &parameter;
      continue;
    }
    if (layers_.empty() || layers_.back().parameters.matrices.back() != nullptr) layers_.emplace_back();
    layers_.back().parameters.matrices.at(index) = &parameter;
  }
}

void ExpertPlacement::distribute(size_t device_room, size_t memory_room) {
  for (Layer& layer : layers_) layer.on_device = layer.in_memory = 0;
  share_out(layers_, device_room, [](Layer& layer) { return &layer.on_device; });
  share_out(layers_, memory_room, [](Layer& layer) { return layer.resident() ? nullptr : &layer.in_memory; });
}

ExpertPlacement::Shares ExpertPlacement::shares() const {
  Shares shares;
  for (const Layer& layer : layers_) {
    const size_t each = layer.parameters.bytes_each();
    shares.device += each * layer.on_device;
    shares.memory += each * layer.in_memory;
    shares.disk += each * std::max<int64_t>(0, layer.parameters.count() - layer.on_device - layer.in_memory);
  }
  return shares;
}

bool ExpertPlacement::needs_spill(const Layer& layer, size_t matrix) const {
  return layer.reads_disk() && !source_.is_stored_ready(layer.parameters.matrices.at(matrix)->slices.front());
}

size_t ExpertPlacement::spill_bytes() const {
  size_t bytes = 0;
  for (const Layer& layer : layers_) {
    for (const size_t i : layer.parameters.present()) {
      const Parameter& matrix = *layer.parameters.matrices[i];
      if (needs_spill(layer, i)) bytes += matrix.rows() * row_bytes(matrix.slices.front().format, matrix.width);
    }
  }
  return bytes;
}

void ExpertPlacement::place(Context& device, Context* memory) {
  if (const Routing& routing = source_.model().routing(); routing.lookahead_steps > 0 &&
                                                          !source_.has_new_lookahead_head() &&
                                                          std::ranges::any_of(layers_, &Layer::reads_disk)) {
    predictor_ = std::cref(lookahead_.emplace(routing));
    device.on_lookahead = [this, &device](const Tensor& logits) { lookahead_->observe(device.stream(), logits); };
  }
  for (size_t index = 0; index < layers_.size(); ++index) {
    Layer& layer = layers_[index];
    layer.tiers.reset();
    if (!layer.resident()) {
      layer.tiers.emplace(layer.parameters, TieredExperts::Tier{&device, layer.on_device},
                          TieredExperts::Tier{memory, layer.in_memory}, threads_, counts_);
      layer.tiers->approximates = approximate_;
      layer.tiers->on_pass = [this, index](int64_t tokens) { prefetch_after(index, tokens); };
    }
    Arena shapes_only("weights");
    const ExpertMatrices whole = layer.parameters.take(layer.tiers ? shapes_only : device.workspace()[Region::Weights],
                                                       layer.parameters.count());
    for (const size_t i : layer.parameters.present()) {
      Parameter& matrix = *layer.parameters.matrices[i];
      matrix.parts = {{.matrix = whole[i]}};
      matrix.weight = {.parts = matrix.parts};
      matrix.store = layer.tiers ? &*layer.tiers : nullptr;
    }
  }
}

void ExpertPlacement::load(const std::function<SpillFile&()>& spill, std::vector<Transfer>& to_device,
                           std::vector<Transfer>& to_memory) {
  for (Layer& layer : layers_) {
    TieredExperts::Readers disk;
    for (const size_t i : layer.parameters.present()) {
      const Parameter& matrix = *layer.parameters.matrices[i];
      const RowReader& read = layer.source[i] = source_.reader(matrix, matrix.slices.front());
      if (layer.resident()) to_device.push_back({matrix.parts.front().matrix, read});
      if (layer.reads_disk()) disk[i] = read;
      if (needs_spill(layer, i))
        disk[i] = spill().add(matrix.slices.front().format, matrix.rows(), matrix.width, read, threads_);
      if (const Tensor copy = layer.tiers ? layer.tiers->memory_biases()[i] : Tensor{}) {
        const Parameter& bias = *layer.parameters.biases[i];
        to_memory.push_back({unquantized(copy.reshaped(1, copy.count())), source_.reader(bias, bias.slices.front())});
      }
    }
    if (layer.tiers) layer.tiers->start(layer.source, std::move(disk), to_device, to_memory);
  }
}

std::optional<ExpertCounts> ExpertPlacement::counts() const {
  return std::ranges::all_of(layers_, &Layer::resident) ? std::nullopt : std::optional(counts_);
}

// Only while decoding one sequence: larger passes use most experts anyway.
void ExpertPlacement::prefetch_after(size_t layer, int64_t tokens) {
  if (!predictor_ || tokens > 1) {
    token_watch_.reset();
    return;
  }
  const auto tiered = [](const Layer& own) { return own.tiers.has_value(); };
  auto next = std::find_if(layers_.begin() + static_cast<ptrdiff_t>(layer) + 1, layers_.end(), tiered);
  if (next == layers_.end()) {
    if (token_watch_) trial_.record(token_watch_->seconds());
    token_watch_.emplace();
    return;
  }
  if (trial_.prefetches() && next->reads_disk()) next->tiers->prefetch(predictor_(next - layers_.begin()));
}

}  // namespace ferrule
