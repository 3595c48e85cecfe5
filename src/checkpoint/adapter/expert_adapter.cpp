#include "checkpoint/adapter/expert_adapter.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "checkpoint/expert_names.h"
#include "core/error.h"

namespace ferrule {
namespace {

using Module = StoredAdapter::Module;

// PEFT wraps the experts once for each adapted parameter. With two, down_proj's is the outer one.
constexpr std::string_view kInnerWrapper = ".base_layer";

// Of `size` elements for each expert.
void read_expert(const std::vector<const StoredTensor*>& tensors, int64_t expert, int64_t size, int64_t first,
                 int64_t count, float* target) {
  const bool stacked = tensors.size() == 1;
  tensors.at(stacked ? 0 : expert)->read((stacked ? expert * size : 0) + first, count, target, DType::F32);
}

// The modules of one matrix of a layer, by expert.
using Gathered = std::map<int64_t, const Module*>;

ExpertFactors::Part join_part(const Gathered& modules, Module& fused) {
  const Module& first = *modules.begin()->second;
  const int64_t experts = first.experts > 0 ? first.experts : std::ssize(modules);
  if (fused.a == nullptr) fused = {fused.name, 0, first.inputs, first.outputs, 0, first.a, first.b, experts};
  ExpertFactors::Part part{.rank = first.rank, .scale = first.scale};
  for (const auto& [index, module] : modules) {
    if (index != std::ssize(part.a) || experts != fused.experts || module->experts != first.experts ||
        (first.experts > 0 && index > 0) || module->rank != first.rank || module->scale != first.scale ||
        module->inputs != fused.inputs || module->outputs != fused.outputs) {
      throw InputError("at the tensor {}, a layer's experts are not all adapted alike, with one shape, rank and scale",
                       module->a->name);
    }
    part.a.push_back(module->a);
    part.b.push_back(module->b);
  }
  fused.rank += part.rank;
  if (std::abs(part.scale) > std::abs(fused.scale)) fused.scale = part.scale;
  return part;
}

// The modules that one of transformers' parameters joins.
struct Parts {
  std::vector<Gathered> each;
  bool interleaved = false;
};

Module join_parts(const std::string& name, const Parts& parts) {
  Module fused{name};
  ExpertFactors factors;
  for (const Gathered& part : parts.each)
    factors.parts.push_back(part.empty() ? ExpertFactors::Part{} : join_part(part, fused));
  fused.parts = std::ssize(parts.each);
  fused.interleaved = parts.interleaved;
  fused.factors = std::make_shared<const ExpertFactors>(std::move(factors));
  return fused;
}

}  // namespace

void InterleavedB::read(const StoredTensor& tensor, int64_t first, int64_t count, float* target) const {
  const int64_t size = outputs * rank;
  std::vector<float> row(static_cast<size_t>(rank * experts));
  for (int64_t part = first / size / experts; part * experts * size < first + count; ++part) {
    const int64_t first_expert = std::max<int64_t>(0, first / size - part * experts);
    const int64_t end_expert = std::min(experts, (first + count - 1) / size + 1 - part * experts);
    for (int64_t output = 0; output < outputs; ++output) {
      tensor.read(stored_row(part, output) * std::ssize(row), std::ssize(row), row.data(), DType::F32);
      for (int64_t expert = first_expert; expert < end_expert; ++expert) {
        const int64_t start = (part * experts + expert) * size + output * rank - first;
        for (int64_t k = std::max<int64_t>(0, -start); k < std::min(rank, count - start); ++k)
          target[start + k] = row[k * experts + expert];
      }
    }
  }
}

void InterleavedB::produce(const Source& source, int64_t first, int64_t count, float* target) const {
  const int64_t width = rank * experts;
  for (int64_t part = 0; part < parts; ++part) {
    // The outputs of this part whose stored rows come before this one.
    const auto outputs_before = [&](int64_t row) {
      return std::clamp<int64_t>(parts_alternate ? (row - part + parts - 1) / parts : row - part * outputs, 0, outputs);
    };
    const int64_t first_output = outputs_before(first / width);
    std::vector<float> values(
        static_cast<size_t>((outputs_before((first + count - 1) / width + 1) - first_output) * rank));
    for (int64_t expert = 0; expert < experts && !values.empty(); ++expert) {
      source(((part * experts + expert) * outputs + first_output) * rank, std::ssize(values), values.data());
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        const int64_t place = stored_row(part, first_output + i / rank) * width + i % rank * experts + expert - first;
        if (place >= 0 && place < count) target[place] = values[i];
      }
    }
  }
}

void ExpertFactors::read_a(const Module& module, int64_t first_row, int64_t rows, float* target) const {
  for (int64_t row = first_row; row < first_row + rows; ++row, target += module.inputs) {
    const Part* part = parts.data();
    int64_t k = row % module.rank;
    for (; k >= part->rank; ++part) k -= part->rank;
    read_expert(part->a, row / module.rank, part->rank * module.inputs, k * module.inputs, module.inputs, target);
  }
}

void ExpertFactors::read_b(const Module& module, int64_t first_row, int64_t rows, float* target) const {
  std::fill_n(target, rows * module.rank, 0.0F);
  for (int64_t done = 0, count = 0; done < rows; done += count) {
    const int64_t matrix = (first_row + done) / module.outputs;
    const int64_t output = (first_row + done) % module.outputs;
    count = std::min(rows - done, module.outputs - output);
    const Part& part = parts.at(matrix / module.experts);
    if (part.rank == 0 || module.scale == 0) continue;
    std::vector<float> values(static_cast<size_t>(count * part.rank));
    read_expert(part.b, matrix % module.experts, module.outputs * part.rank, output * part.rank, std::ssize(values),
                values.data());
    const int64_t first_rank = &part == &parts.front() ? 0 : parts.front().rank;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      target[(done + i / part.rank) * module.rank + first_rank + i % part.rank] =
          static_cast<float>(values[i] * (part.scale / module.scale));
    }
  }
}

void name_fused_experts(std::vector<Module>& modules, const AdapterConfig& config, const StoredNames& in_config) {
  std::set<std::string> names;
  for (const Module& module : modules) names.insert(module.name);
  for (Module& module : modules) {
    const bool inner = module.name.ends_with(kInnerWrapper);
    const std::string experts = module.name.substr(0, module.name.size() - (inner ? kInnerWrapper.size() : 0));
    if (!experts.ends_with(".experts") || module.experts > 0) continue;
    const ExpertModule up{experts.substr(0, experts.rfind('.')), ExpertMatrix::Up};
    const bool is_up = inner || (!names.contains(experts + std::string(kInnerWrapper)) &&
                                 config.targets(in_config.stored(up.fused())));
    module.name = is_up ? up.fused() : experts + ".down_proj";
    module.parts = is_up ? up.fused_parts() : 1;
    const int64_t rank = config.rank_for(in_config.stored(module.name));
    if (module.rank % rank != 0 || module.outputs % module.parts != 0) {
      throw InputError("the tensors {} {} and {} {} are not those of experts with the rank {} of adapter_config.json",
                       module.a->name, shape_text(module.a->shape), module.b->name, shape_text(module.b->shape), rank);
    }
    module.experts = module.rank / rank;
    module.rank = rank;
    module.outputs /= module.parts;
  }
}

bool fuse_experts(std::vector<Module>& modules, bool from_mlx) {
  std::vector<Module> result;
  std::map<std::string, Parts> gathered;
  const bool keeps_block = std::ranges::any_of(modules, keeps_block_name, &Module::name);
  for (const Module& module : modules) {
    const auto parsed = from_mlx ? ExpertModule::parse_mlx(module.name) : ExpertModule::parse(module.name);
    if (!parsed) {
      result.emplace_back(module).name = transformers_name(module.name, keeps_block);
      continue;
    }
    Parts& parts = gathered[transformers_name(parsed->fused(), keeps_block)];
    parts.each.resize(static_cast<size_t>(parsed->fused_parts()));
    parts.interleaved = parsed->interleaved;
    if (!parts.each[parsed->fused_part()].emplace(parsed->expert.value_or(0), &module).second)
      throw InputError("the tensor {} is for experts that another adapts too", module.a->name);
  }
  for (const auto& [name, parts] : gathered) result.push_back(join_parts(name, parts));
  std::ranges::sort(result, {}, &Module::name);
  if (const auto twin = std::ranges::adjacent_find(result, {}, &Module::name); twin != result.end())
    throw InputError("the tensors {} and {} are for the same module", twin->a->name, std::next(twin)->a->name);
  modules = std::move(result);
  return !gathered.empty();
}

void target_exactly(const std::vector<Module>& modules, AdapterConfig& config) {
  config.target_modules.clear();
  config.target_parameters.clear();
  config.rank_pattern.clear();
  config.alpha_pattern.clear();
  std::erase_if(config.kept, [](const auto& setting) {
    return setting.first.ends_with("_modules") || setting.first.starts_with("layers_");
  });
  for (const Module& module : modules) {
    const std::string name = is_router(module.name) ? module.name + ".weight" : module.name;
    (module.experts > 0 || is_router(module.name) ? config.target_parameters : config.target_modules).push_back(name);
    const auto rank = static_cast<double>(module.rank);
    const double divisor = config.rslora ? std::sqrt(rank) : rank;
    if (module.rank != config.rank) config.rank_pattern.emplace_back(exact_pattern(name), module.rank);
    if (module.scale != config.alpha / divisor)
      config.alpha_pattern.emplace_back(exact_pattern(name), module.scale * divisor);
  }
}

std::string peft_wrapper(const StoredAdapter& adapter, const Module& module) {
  if (module.experts == 0) return module.name;
  std::string wrapper = module.name.substr(0, module.name.rfind('.'));
  if (!module.name.ends_with(".down_proj") && adapter.find(wrapper + ".down_proj") != nullptr) wrapper += kInnerWrapper;
  return wrapper;
}

}  // namespace ferrule
