#pragma once

#include <string>

#include "backend/kernel.h"

// Why a call takes a plain kernel that is many times slower than the tuned one, or nothing. Users see each reason
// once, so it may name sizes of the model, but none of a batch.
namespace ferrule::cuda {

std::string slow_path_of(const Kernel& call);

// These are asked only about 16-bit types. Each is defined beside the enqueue() that makes the choice.
std::string slow_path(const kernel::Attention& call);
std::string slow_path(const kernel::AttentionBackward& call);
std::string slow_path(const kernel::PagedAttention& call);

std::string slow_path(const kernel::HeadMatmul& call);
std::string slow_path(const kernel::ChooseKeys& call);
std::string slow_path(const kernel::LatentAttention& call);
std::string slow_path(const kernel::LatentAttentionBackward& call);

std::string slow_path(const kernel::Matmul& call);
std::string slow_path(const kernel::Lora& call);

inline constexpr const char* kPlainExperts =
    "the experts' products run without tensor cores, which need sizes and LoRA ranks that are multiples of 8";
std::string slow_path(const kernel::GroupedMatmul& call);
std::string slow_path(const kernel::GroupedOuterProduct& call);

}  // namespace ferrule::cuda
