#pragma once

#include <filesystem>
#include <functional>
#include <span>

#include "checkpoint/safetensors.h"
#include "nn/parameters.h"

// Whole float tensors, between a device and the files that hold them by name.
namespace ferrule {

// Writes elements [first, first + count) of a tensor to host memory, in its view's type. Several threads call it.
using ValueSource = std::function<void(const NamedTensor& tensor, int64_t first, int64_t count, void* target)>;

// The tensors must have passed check_stored().
ValueSource stored_values(const TensorFiles& files);
// Initial values, from the seed, the tensor's name and the index alone. Matrices get this standard deviation.
ValueSource initial_values(uint64_t seed, float deviation);

// Throws InputError for the first tensor that is missing, has another shape or is no float.
void check_stored(const TensorFiles& files, std::span<const NamedTensor> tensors, std::string_view origin);

void load_tensors(Device& device, std::span<const NamedTensor> tensors, const ValueSource& source, int threads);
void save_tensors(Device& device, std::span<const NamedTensor> tensors, const std::filesystem::path& path);
// For a file that holds more. The tensors must outlive the entries. The parts of a fused tensor
// follow each other in order.
std::vector<TensorToWrite> entries_for(Device& device, std::span<const NamedTensor> tensors);

}  // namespace ferrule
