#include "check/families.h"

#include <array>

namespace ferrule::check {

std::span<const Family> families() {
  static constexpr auto kFamilies = std::to_array<Family>({
      {"GEMM", gemm},
      {"quantized GEMM", quantized_gemm},
      {"LoRA", lora},
      {"routing", routing},
      {"experts", experts},
      {"elementwise", elementwise},
      {"activations", activations},
      {"rows", rows},
      {"norms", norms},
      {"RoPE", rope},
      {"dependent calls", dependent_calls},
      {"attention", attention},
      {"attention sinks", attention_sinks},
      {"wide heads", wide_heads},
      {"paged attention", paged_attention},
      {"latent attention", latent_attention},
      {"convolution", convolution},
      {"gated delta rule", delta_rule},
      {"selective scan", selective_scan},
      {"losses", losses},
      {"sampling", sampling},
      {"optimizer", optimizer},
  });
  return kFamilies;
}

}  // namespace ferrule::check
