#pragma once

#include <functional>
#include <vector>

#include "checkpoint/adapter/stored_adapter.h"

// Adapters of routed experts, in the form that PEFT gives them: one for each layer's fused gate and up, and one for its
// down. In memory A is [experts, rank, inputs] and B is [parts, experts, outputs, rank].
namespace ferrule {

// PEFT's files hold B as [parts * outputs, rank * experts]. Ranges count elements.
struct InterleavedB {
  int64_t parts = 0;
  int64_t experts = 0;
  int64_t outputs = 0;
  int64_t rank = 0;
  bool parts_alternate = false;  // by row, as in the parameter of an interleaved ExpertLayout

  int64_t stored_row(int64_t part, int64_t output) const {
    return parts_alternate ? output * parts + part : part * outputs + output;
  }
  std::vector<int64_t> stored_shape() const { return {parts * outputs, rank * experts}; }
  // A range of the order in memory.
  void read(const StoredTensor& tensor, int64_t first, int64_t count, float* target) const;
  // A range of the order in files, from ranges of that in memory.
  using Source = std::function<void(int64_t first, int64_t count, float* target)>;
  void produce(const Source& source, int64_t first, int64_t count, float* target) const;
};

// Where a file has gate and up apart, their ranks are joined, and each half of B is zero for the other's.
class ExpertFactors {
 public:
  // The adapter of one matrix, as a tensor for each expert or as one for all. It is empty if there is none.
  struct Part {
    std::vector<const StoredTensor*> a, b;
    int64_t rank = 0;
    double scale = 0;
  };
  std::vector<Part> parts;

  void read_a(const StoredAdapter::Module& module, int64_t first_row, int64_t rows, float* target) const;
  void read_b(const StoredAdapter::Module& module, int64_t first_row, int64_t rows, float* target) const;
};

// Gives PEFT's pairs of tensors for fused experts their parameters' names, and an expert's dimensions.
void name_fused_experts(std::vector<StoredAdapter::Module>& modules, const AdapterConfig& config,
                        const StoredNames& in_config);

// Replaces the modules that adapt single or stacked experts with fused ones, gives all transformers' names, and sorts
// them. Returns whether any was replaced.
bool fuse_experts(std::vector<StoredAdapter::Module>& modules, bool from_mlx);

// Makes the config describe exactly these modules, routers and fused experts among them.
void target_exactly(const std::vector<StoredAdapter::Module>& modules, AdapterConfig& config);

// What PEFT puts before ".lora_A.weight" in the name of the module's tensor.
std::string peft_wrapper(const StoredAdapter& adapter, const StoredAdapter::Module& module);

}  // namespace ferrule
