#include "checkpoint/stored_rows.h"

#include <algorithm>

#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {

StoredRows StoredRows::open(const TensorFiles& files, const Json& config, const std::string& name,
                            std::span<const int64_t> shape, std::string_view origin) {
  StoredRows rows;
  rows.matrices_ = {StoredMatrix::open(files, config, name, shape, origin)};
  rows.run_rows_ = rows.matrices_.front().rows;
  return rows;
}

StoredRows StoredRows::open_experts(const TensorFiles& files, const Json& config, const StoredNames& names,
                                    const ExpertLayout& layout, std::span<const int64_t> shape,
                                    std::string_view origin) {
  StoredRows rows;
  rows.run_rows_ = shape[1];
  const auto has = [&](const std::string& name) { return files.find(names.stored(name)) != nullptr; };
  // Where no form is found, the error names the one that the makers use.
  if (has(layout.fused) || (!layout.published_fused.empty() && !has(layout.of_expert(0)))) {
    rows.first_ = layout.part * shape[1];
    rows.step_ = layout.parts * shape[1];
    const std::string name = names.stored(has(layout.fused) ? layout.fused : layout.published_fused);
    rows.matrices_ = {StoredMatrix::open(files, config, name, std::vector{shape[0], rows.step_, shape[2]}, origin)};
    return rows;
  }
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    const StoredMatrix& matrix = rows.matrices_.emplace_back(
        StoredMatrix::open(files, config, names.stored(layout.of_expert(expert)), shape.subspan(1), origin));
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
  for (int64_t done = 0; done < target.rows();) {
    const int64_t run = (first_row + done) / run_rows_;
    const int64_t row = (first_row + done) % run_rows_;
    const int64_t count = std::min(run_rows_ - row, target.rows() - done);
    matrices_.at(matrices_.size() > 1 ? run : 0).read(first_ + run * step_ + row, target.row_range(done, count));
    done += count;
  }
}

}  // namespace ferrule
