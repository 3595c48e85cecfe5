#pragma once

#include <span>
#include <string_view>

#include "check/trial.h"

namespace ferrule::check {

// Kernels that are checked and named together. Every kind of Kernel is in some family, as a test makes sure.
struct Family {
  std::string_view name;
  void (*run)(Trial& trial);
};

std::span<const Family> families();

// In cases/, a file for each subject.
void gemm(Trial& trial);
void quantized_gemm(Trial& trial);
void lora(Trial& trial);
void routing(Trial& trial);
void experts(Trial& trial);

void elementwise(Trial& trial);
void activations(Trial& trial);
void rows(Trial& trial);
void norms(Trial& trial);
void rope(Trial& trial);
void dependent_calls(Trial& trial);

void attention(Trial& trial);
void attention_sinks(Trial& trial);
void wide_heads(Trial& trial);
void paged_attention(Trial& trial);
void latent_attention(Trial& trial);

void convolution(Trial& trial);
void delta_rule(Trial& trial);
void selective_scan(Trial& trial);

void losses(Trial& trial);
void sampling(Trial& trial);
void optimizer(Trial& trial);

}  // namespace ferrule::check
