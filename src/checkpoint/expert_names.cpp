#include "checkpoint/expert_names.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace ferrule {
namespace {

constexpr std::string_view kOldBlock = ".block_sparse_moe";
// In the order of ExpertMatrix.
constexpr std::array<std::string_view, 3> kUsualNames = {"gate_proj", "up_proj", "down_proj"};
constexpr std::array<std::string_view, 3> kNumberedNames = {"w1", "w3", "w2"};
constexpr std::array<std::string_view, 3> kUngatedNames = {"", "fc1", "fc2"};

// Takes the last part off a dotted name.
std::string_view pop(std::string_view& name) {
  const size_t dot = name.rfind('.');
  const std::string_view last = name.substr(dot + 1);
  name = name.substr(0, dot == std::string_view::npos ? 0 : dot);
  return last;
}

}  // namespace

std::optional<ExpertModule> ExpertModule::parse(std::string_view module) {
  const std::string_view leaf = pop(module);
  const auto& names = leaf.starts_with('w') ? kNumberedNames : leaf.starts_with("fc") ? kUngatedNames : kUsualNames;
  const auto name = std::ranges::find(names, leaf);
  if (name == names.end()) return std::nullopt;
  const auto matrix = static_cast<ExpertMatrix>(name - names.begin());
  const std::string_view owner = pop(module);
  if (owner == "switch_mlp" || (owner == "switch_glu" && pop(module) == "experts"))
    return ExpertModule{std::string(module), matrix};
  uint32_t index = 0;
  const auto [end, error] = std::from_chars(owner.data(), owner.data() + owner.size(), index);
  if (error != std::errc() || end != owner.data() + owner.size() || pop(module) != "experts") return std::nullopt;
  return ExpertModule{std::string(module), matrix, index};
}

std::optional<ExpertModule> ExpertModule::parse_mlx(std::string_view module) {
  if (auto parsed = parse(module)) return parsed;
  const auto name = std::ranges::find(kUsualNames, pop(module));
  if (name == kUsualNames.end() || pop(module) != "experts") return std::nullopt;
  return ExpertModule{std::string(module), static_cast<ExpertMatrix>(name - kUsualNames.begin()), std::nullopt, true};
}

std::string ExpertModule::fused() const { return block + ".experts." + fused_leaf(matrix, has_gated_experts(block)); }

int64_t ExpertModule::fused_parts() const { return matrix != ExpertMatrix::Down && has_gated_experts(block) ? 2 : 1; }

bool has_gated_experts(std::string_view block) { return !block.ends_with(".mixer"); }

const char* fused_leaf(ExpertMatrix matrix, bool gated) {
  return matrix == ExpertMatrix::Down ? "down_proj" : gated ? "gate_up_proj" : "up_proj";
}

bool keeps_block_name(std::string_view module) {
  // Only transformers 5 has fused experts, so their names are its own already.
  return module.find(".block_sparse_moe.router") != std::string_view::npos ||
         (module.find(kOldBlock) != std::string_view::npos && is_fused_experts(module));
}

std::string transformers_name(std::string module, bool keeps_block) {
  if (module.ends_with(".router.layer")) module.resize(module.rfind('.'));
  if (const size_t start = module.find(kOldBlock); start != std::string::npos && !keeps_block)
    module.replace(start, kOldBlock.size(), ".mlp");
  return module;
}

bool is_router(std::string_view module) {
  return module.ends_with(".mlp.gate") || module.ends_with(".mixer.gate") || module.ends_with(".feed_forward.gate") ||
         module.ends_with(".router");
}

bool is_fused_experts(std::string_view module) {
  return module.ends_with(".experts.gate_up_proj") || module.ends_with(".experts.up_proj") ||
         module.ends_with(".experts.down_proj");
}

bool is_latent_expansion(std::string_view module) { return module.ends_with(".kv_b_proj"); }

bool is_target(std::string_view module, std::string_view target) {
  return module.ends_with(target) &&
         (module.size() == target.size() || module[module.size() - target.size() - 1] == '.');
}

}  // namespace ferrule
