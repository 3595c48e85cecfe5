#include "convert/source.h"

#include <utility>

namespace ferrule {

using Role = Parameter::Role;

WeightMatrix float_rows(std::vector<float>& values, int64_t cols) {
  return unquantized({reinterpret_cast<std::byte*>(values.data()), DType::F32, std::ssize(values) / cols, cols, cols});
}

ConvertSource::ConvertSource(std::filesystem::path folder, std::optional<TensorFiles> weights, uint64_t seed)
    : folder_(std::move(folder)), source_(Config::read(folder_ / "config.json"), std::move(weights), {}, seed) {
  for (const Parameter& parameter : source_.model().parameters()) {
    if (parameter.role == Role::Constant) continue;
    for (const Parameter::Slice& slice : parameter.slices) {
      tensors_.push_back({slice.name, parameter.shape_of(slice), parameter.role, source_.stored_format(slice),
                          source_.reader(parameter, slice)});
    }
  }
}

void ConvertSource::merge(const StoredAdapter& adapter) {
  std::vector<StoredAdapter::Projection> projections;
  for (SourceTensor& tensor : tensors_) {
    if (tensor.role != Role::Matrix || tensor.name == Model::kHeadName) continue;
    projections.push_back({tensor.module(), tensor.cols(), tensor.rows()});
    tensor.update = adapter.find(tensor.module());
  }
  adapter.check_fits(projections);
  adapter_ = &adapter;
}

}  // namespace ferrule
