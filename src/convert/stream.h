#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/gguf.h"
#include "checkpoint/staged_output.h"
#include "convert/convert.h"
#include "convert/source.h"

// The part of a conversion that is the same for every output: read, merge, encode and write, a few rows at a time.
namespace ferrule {

// One of our formats, or one of GGUF's quantized types.
using Encoding = std::variant<WeightFormat, gguf::Type>;

std::string name_of(const Encoding& encoding);

struct OutputTensor {
  const SourceTensor* source = nullptr;
  Encoding encoding;
  std::vector<FilePlace> planes;  // codes, then any scales and biases
  // If not 0, the two halves of each head of this size are interleaved, for a RoPE that rotates neighbours.
  int64_t interleaved_head = 0;
  // Of experts that are not written as MLX's stack. Then each expert has one of `planes`, unless the layout is
  // reordered.
  const ExpertLayout* unstacked = nullptr;
};

struct ConversionPlan {
  std::vector<PlannedFile> files;
  std::vector<OutputTensor> tensors;
};

// The result does not depend on the number of threads. Throws Interrupted on a stop signal.
MergeQuality write_tensors(const ConvertSource& source, std::span<const OutputTensor> tensors,
                           const StagedOutput& output, int threads, const ConvertProgress& progress);

// What the encoding would do to the update of these tensors, judged by the first rows of each that is adapted.
MergeQuality try_merge(const ConvertSource& source, std::span<const SourceTensor> tensors, const Encoding& encoding);

}  // namespace ferrule
