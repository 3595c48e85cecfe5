#include "generate/adapter_slots.h"

#include <algorithm>

#include "checkpoint/value_checks.h"
#include "core/error.h"
#include "placement/model_source.h"

namespace ferrule {

AdapterSlots::AdapterSlots(Context& context, const Model& model, DType dtype, int64_t slots, int64_t rank)
    : context_(context), model_(model), dtype_(dtype), rank_(rank) {
  const LoraChoice largest = [rank](const std::string&) { return LoraShape{rank}; };
  for (int64_t index = 0; rank > 0 && index < slots; ++index) {
    Arena& weights = context.workspace()[Region::Weights];
    const size_t mark = weights.mark();
    std::byte* start = weights.take(dtype, 0, 0).data;
    Slot& slot = slots_.emplace_back(Slot{.weights = lay_out(weights, largest)});
    slot.memory = {start, weights.mark() - mark};
  }
}

std::vector<kernel::LoraWeights> AdapterSlots::lay_out(Arena& arena, const LoraChoice& choose) const {
  std::vector<kernel::LoraWeights> all;
  for (const Linear& linear : model_.linears()) {
    kernel::LoraWeights& lora = all.emplace_back();
    if (!model_.keeps(linear)) continue;
    int64_t ranks = 0;
    int64_t first_output = 0;
    for (const auto& [module, outputs] : linear.projections()) {
      if (const auto shape = choose(module)) {
        lora.slices.at(lora.slice_count++) = {
            first_output, ranks, shape->scale, {.rows = outputs, .cols = shape->rank}};
        ranks += shape->rank;
      }
      first_output += outputs;
    }
    if (ranks > 0) lora.a = arena.take(dtype_, ranks, linear.inputs());
    for (kernel::LoraSlice& slice : std::span(lora.slices).first(lora.slice_count))
      slice.b = arena.take(dtype_, slice.b.rows, slice.b.cols);
  }
  return all;
}

AdapterSlots::Handle AdapterSlots::open(const std::string& folder) {
  StoredAdapter stored = StoredAdapter::open(folder);
  std::string identity = stored.identity();
  // Requests for one adapter share its open files.
  std::erase_if(opened_, [](const auto& known) { return known.expired(); });
  for (const auto& known : opened_) {
    if (known.lock()->identity == identity) return known.lock();
  }
  if (stored.changes_base()) {
    throw InputError(
        "the adapter in {} changes the embedding, the head or whole weights, so it must be loaded with its model",
        folder);
  }
  stored.check_fits(projections_of(model_));
  if (on_open && !accepted_.contains(identity)) on_open(stored);
  accepted_.insert(identity);
  for (const StoredAdapter::Module& module : stored.modules()) {
    if (module.experts == 0) continue;
    throw InputError(
        "the adapter in {} changes {}, and routed experts cannot be adapted for single requests; merge it into the "
        "model with ferrule fuse, and serve that",
        folder, module.name);
  }
  const int64_t rank = stored.highest_rank();
  if (slots_.empty() || rank > rank_) {
    throw InputError("the adapter in {} has rank {}, but the model was loaded with room for rank {}; load it again",
                     folder, rank, slots_.empty() ? 0 : rank_);
  }
  auto weights = std::make_unique<const os::WatchedFile>(stored.files().tensors().front().file->path());
  Handle adapter = std::make_shared<const Adapter>(std::move(stored), std::move(identity), std::move(weights));
  opened_.push_back(adapter);
  return adapter;
}

std::optional<int64_t> AdapterSlots::hold(const Handle& adapter) {
  auto slot = std::ranges::find(slots_, adapter, &Slot::adapter);
  if (slot == slots_.end()) {
    slot = std::ranges::min_element(slots_, {}, [](const Slot& own) { return std::pair(own.holders, own.last_use); });
    if (slot->holders > 0) return std::nullopt;
    fill_from(slot - slots_.begin(), adapter);
  }
  ++slot->holders;
  slot->last_use = ++uses_;
  return slot - slots_.begin();
}

void AdapterSlots::fill_from(int64_t slot, const Handle& adapter) {
  const StoredAdapter& stored = adapter->stored;
  Shapes shapes;
  for (const auto& module : stored.modules()) shapes[module.name] = {module.rank, static_cast<float>(module.scale)};
  const auto read = [&](const std::string& name, Factor factor) {
    const StoredAdapter::Module& module = *stored.find(name);
    std::vector<float> values(
        static_cast<size_t>(module.rank * (factor == Factor::A ? module.inputs : module.outputs)));
    factor == Factor::A ? stored.read_a(module, values.data()) : stored.read_b(module, values.data());
    if (adapter->weights->was_written())
      throw InputError("{} has changed under this request; send it again", adapter->weights->path().string());
    require_finite(values, name);
    return values;
  };
  slots_[slot].adapter = nullptr;
  fill(slot, shapes, read);
  if (on_fill) on_fill(slot, shapes, read);
  slots_[slot].adapter = adapter;
}

void AdapterSlots::fill(int64_t slot, const Shapes& shapes, const Values& values) {
  Arena arena("adapter's slot");
  arena.assign(slots_[slot].memory);
  slots_[slot].weights = lay_out(arena, [&](const std::string& name) {
    return shapes.contains(name) ? std::optional(shapes.at(name)) : std::nullopt;
  });

  const auto upload = [&](const Tensor& target, const std::vector<float>& floats) {
    std::vector<std::byte> converted(target.bytes());
    convert_floats(floats.data(), DType::F32, converted.data(), dtype_, floats.size());
    context_.stream().upload(target, converted.data());
  };
  auto lora = slots_[slot].weights.begin();
  for (const Linear& linear : model_.linears()) {
    const kernel::LoraSlice* slice = lora->slices.data();
    for (const auto& [module, outputs] : linear.projections()) {
      if (!model_.keeps(linear) || !shapes.contains(module)) continue;
      upload(lora->a.row_range(slice->first_rank, slice->b.cols), values(module, Factor::A));
      upload(slice++->b, values(module, Factor::B));
    }
    ++lora;
  }
}

}  // namespace ferrule
