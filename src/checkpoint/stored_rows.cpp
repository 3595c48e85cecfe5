#include "checkpoint/stored_rows.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

StoredMatrix open_fused(const TensorFiles& files, const Json& config, const std::string& name,
                        const ExpertLayout& layout, std::string_view origin) {
  if (!layout.transposed) return StoredMatrix::open(files, config, name, layout.fused_shape(), origin);
  return StoredMatrix::open_transposed(
      files, name, std::array{layout.experts, layout.parts * layout.outputs, layout.inputs}, origin);
}

}  // namespace

StoredRows StoredRows::open(const TensorFiles& files, const Json& config, const std::string& name,
                            std::span<const int64_t> shape, std::string_view origin) {
  StoredRows rows;
  rows.matrices_ = {StoredMatrix::open(files, config, name, shape, origin)};
  return rows;
}

StoredRows StoredRows::open_experts(const TensorFiles& files, const Json& config, const StoredNames& names,
                                    const ExpertLayout& layout, std::string_view origin) {
  StoredRows rows;
  rows.layout_ = layout;
  const auto has = [&](const std::string& name) { return files.find(names.stored(name)) != nullptr; };
  // Where no form is found, the error names the one that the makers use.
  rows.is_fused_ = has(layout.fused) || (!layout.published_fused.empty() && !has(layout.of_expert(0)));
  if (layout.may_be_mxfp4 && !has(layout.fused) && (has(layout.mxfp4_blocks()) || has_mxfp4_experts(config))) {
    rows.is_fused_ = true;
    rows.matrices_ = {
        StoredMatrix::open_mxfp4(files, names.stored(layout.mxfp4_blocks()), names.stored(layout.mxfp4_scales()),
                                 std::array{layout.experts, layout.parts * layout.outputs, layout.inputs}, origin)};
  } else if (rows.is_fused_) {
    rows.matrices_ = {open_fused(files, config, names.stored(has(layout.fused) ? layout.fused : layout.published_fused),
                                 layout, origin)};
  }
  for (int64_t expert = 0; !rows.is_fused_ && expert < layout.experts; ++expert) {
    const StoredMatrix& matrix = rows.matrices_.emplace_back(StoredMatrix::open(
        files, config, names.stored(layout.of_expert(expert)), std::array{layout.outputs, layout.inputs}, origin));
    if (matrix.format != rows.format()) {
      throw InputError("{}: the tensor {} is {} and {} is {}, but a layer's experts must share a format", origin,
                       matrix.codes->name, name_of(matrix.format), rows.matrices_.front().codes->name,
                       name_of(rows.format()));
    }
  }
  return rows;
}

void StoredRows::read(int64_t first_row, const WeightMatrix& target) const {
  if (shift_ != 0) {
    // In float32, so that the sum is rounded once.
    std::vector<float> values(static_cast<size_t>(target.rows() * target.cols));
    matrices_.front().codes->read(first_row * target.cols, std::ssize(values), values.data(), DType::F32);
    for (float& value : values) value += shift_;
    encode_rows(values.data(), target);
    return;
  }
  if (layout_.empty()) return matrices_.front().read(first_row, target);
  if (layout_.is_bias) return read_biases(first_row, target);
  for (int64_t done = 0; done < target.rows();) {
    const int64_t row = first_row + done;
    const WeightMatrix own =
        target.row_range(done, std::min(layout_.outputs - row % layout_.outputs, target.rows() - done));
    if (is_fused_) {
      matrices_.front().read(layout_.fused_row(row), own, layout_.interleaved ? layout_.parts : 1);
    } else {
      matrices_.at(row / layout_.outputs).read(row % layout_.outputs, own);
    }
    done += own.rows();
  }
}

void StoredRows::read_biases(int64_t first_expert, const WeightMatrix& target) const {
  std::vector<float> fused(static_cast<size_t>(layout_.parts * layout_.outputs));
  std::vector<float> own(static_cast<size_t>(layout_.outputs));
  for (int64_t row = 0; row < target.rows(); ++row) {
    matrices_.front().codes->read((first_expert + row) * std::ssize(fused), std::ssize(fused), fused.data(),
                                  DType::F32);
    for (int64_t output = 0; output < layout_.outputs; ++output) own[output] = fused[layout_.fused_row(output)];
    encode_rows(own.data(), target.row_range(row, 1));
  }
}

}  // namespace ferrule
