#include "checkpoint/stored_rows.h"

#include <algorithm>

#include "checkpoint/expert_names.h"
#include "core/error.h"
#include "core/quantize.h"

namespace ferrule {

StoredRows StoredRows::open(const TensorFiles& files, const Json& config, const std::string& name,
                            std::span<const int64_t> shape, std::string_view origin) {
  StoredRows rows;
  const auto module = ExpertModule::parse(std::string_view(name).substr(0, name.rfind('.')));
  if (!module || files.find(name) != nullptr) {
    const std::string renamed = transformers_name(name);
    const bool is_renamed = files.find(name) == nullptr && files.find(renamed) != nullptr;
    rows.matrices_ = {StoredMatrix::open(files, config, is_renamed ? renamed : name, shape, origin)};
    rows.run_rows_ = rows.matrices_.front().rows;
    return rows;
  }

  rows.run_rows_ = shape[1];
  if (files.find(module->fused()) != nullptr) {
    rows.first_ = module->fused_part() * shape[1];
    rows.step_ = module->fused_parts() * shape[1];
    rows.matrices_ = {
        StoredMatrix::open(files, config, module->fused(), std::vector{shape[0], rows.step_, shape[2]}, origin)};
    return rows;
  }
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    const StoredMatrix& matrix = rows.matrices_.emplace_back(
        StoredMatrix::open(files, config, module->of_expert(expert) + ".weight", shape.subspan(1), origin));
    if (matrix.format != rows.format()) {
      throw InputError("{}: the tensor {} is {} and {} is {}, but a layer's experts must share a format", origin,
                       matrix.codes->name, name_of(matrix.format), rows.matrices_.front().codes->name,
                       name_of(rows.format()));
    }
  }
  return rows;
}

void StoredRows::read(int64_t first_row, const WeightMatrix& target) const {
  for (int64_t done = 0; done < target.rows();) {
    const int64_t run = (first_row + done) / run_rows_;
    const int64_t row = (first_row + done) % run_rows_;
    const int64_t count = std::min(run_rows_ - row, target.rows() - done);
    matrices_.at(matrices_.size() > 1 ? run : 0).read(first_ + run * step_ + row, target.row_range(done, count));
    done += count;
  }
}

}  // namespace ferrule
