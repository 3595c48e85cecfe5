#include "convert/stream.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "checkpoint/stored_matrix.h"
#include "checkpoint/value_checks.h"
#include "core/error.h"
#include "core/parallel.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

constexpr int64_t kPieceValues = int64_t{1} << 17;  // stays in a core's cache

void read_b_transposed(const StoredAdapter& adapter, const StoredAdapter::Module& module, std::vector<float>& target) {
  std::vector<float> b(target.size());
  adapter.read_b(module, b.data());
  for (int64_t i = 0; i < std::ssize(b); ++i) target[i % module.rank * module.outputs + i / module.rank] = b[i];
}

// An adapter's change to one matrix, or to each of a stack: scale * B A.
class Update {
 public:
  Update(const StoredAdapter& adapter, const SourceTensor& tensor)
      : rank_(tensor.update->rank),
        cols_(tensor.cols()),
        matrix_rows_(tensor.matrix_rows()),
        strips_(ceil_div(cols_, kPanel)),
        b_(static_cast<size_t>(tensor.rows() * rank_)),
        panels_(static_cast<size_t>(tensor.matrices() * strips_ * rank_)) {
    const StoredAdapter::Module& module = *tensor.update;
    // The embedding's update is the transpose of that product, so its two factors change places.
    const bool transposed = module.name == kEmbeddingModule;
    std::vector<float> a(static_cast<size_t>(rank_ * cols_));
    for (int64_t matrix = 0; matrix < tensor.matrices(); ++matrix) {
      if (transposed) {
        read_b_transposed(adapter, module, a);
      } else {
        adapter.read_a_rows(module, matrix * rank_, rank_, a.data());
      }
      require_finite(a, module.a->name);
      for (int64_t i = 0; i < std::ssize(a); ++i)
        panels_[(matrix * strips_ + i % cols_ / kPanel) * rank_ + i / cols_][i % cols_ % kPanel] = a[i];
    }
    if (transposed) {
      adapter.read_a_columns(module, 0, tensor.rows(), b_.data());
    } else if (const ExpertLayout* layout = tensor.expert_layout()) {
      adapter.read_b_rows(module.for_model(layout->interleaved), layout->part * tensor.rows(), tensor.rows(),
                          b_.data());
    } else {
      adapter.read_b(module, b_.data());
    }
    for (float& value : b_) value = static_cast<float>(value * module.scale);
    require_finite(b_, module.b->name);
  }

  // Of one matrix.
  std::vector<float> rows(int64_t first, int64_t count) const {
    std::vector<float> change(static_cast<size_t>(count * cols_));
    for (int64_t col = 0; col < cols_; col += kPanel) {
      const Panel* a = &panels_[(first / matrix_rows_ * strips_ + col / kPanel) * rank_];
      for (int64_t row = 0; row < count; ++row) {
        const float* b = &b_[(first + row) * rank_];
        Panel sums{};
        for (int64_t k = 0; k < rank_; ++k) {
#pragma GCC unroll 32
          for (int64_t i = 0; i < kPanel; ++i) sums[i] += b[k] * a[k][i];
        }
        std::copy_n(sums.begin(), std::min(kPanel, cols_ - col), &change[row * cols_ + col]);
      }
    }
    return change;
  }

 private:
  // A is kept in strips of columns whose sums fit in registers.
  static constexpr int64_t kPanel = 32;
  using Panel = std::array<float, kPanel>;

  int64_t rank_;
  int64_t cols_;
  int64_t matrix_rows_;
  int64_t strips_;
  std::vector<float> b_;
  std::vector<Panel> panels_;
};

// The sums behind a MergeQuality.
struct MergeSums {
  double intended = 0;
  double achieved = 0;
  double error = 0;
  double count = 0;

  void add(const MergeSums& other) {
    intended += other.intended;
    achieved += other.achieved;
    error += other.error;
    count += other.count;
  }
  MergeQuality quality() const {
    if (intended == 0) return {};
    // Overshooting is as wrong as falling short; it happens where a tiny update breaks ties. And noise can resemble
    // an update by chance, so three standard errors count as lost.
    const double noise = std::sqrt(error / intended);
    return {std::min(1.0, std::abs(1 - achieved / intended) + 3 * noise / std::sqrt(count)), noise};
  }
};

// `decoded` gets what a reader of the planes will see, if it is not null. It may be `values`.
Planes encode(const std::vector<float>& values, const SourceTensor& tensor, const Encoding& encoding,
              std::vector<float>* decoded) {
  Planes planes;
  if (const auto* type = std::get_if<gguf::Type>(&encoding)) {
    require_float16_range(values, tensor.name);
    std::byte* blocks = planes.emplace_back(gguf::bytes_of(*type, std::ssize(values))).data();
    gguf::quantize(values, *type, blocks);
    if (decoded != nullptr) gguf::dequantize(blocks, *type, *decoded);
    return planes;
  }
  const auto& format = std::get<WeightFormat>(encoding);
  (format.dtype == DType::F16 ? require_float16_range : require_finite)(values, tensor.name);
  const WeightMatrix matrix = allocate_in(planes, format, std::ssize(values) / tensor.cols(), tensor.cols());
  encode_rows(values.data(), matrix);
  if (decoded != nullptr) decode_rows(matrix, decoded->data());
  return planes;
}

// Quantizing again would move the codes, so they are copied, and only scales and biases change their type.
Planes copy_codes(const SourceTensor& tensor, DType dtype, int64_t first, int64_t rows) {
  Planes planes;
  tensor.read(first, allocate_in(planes, tensor.format, rows, tensor.cols()));
  for (size_t plane = 1; dtype != tensor.format.dtype && plane < planes.size(); ++plane) {
    std::vector<float> values(planes[plane].size() / size_of(tensor.format.dtype));
    convert_floats(planes[plane].data(), tensor.format.dtype, values.data(), DType::F32, values.size());
    if (dtype == DType::F16) require_float16_range(values, tensor.name);
    planes[plane].resize(values.size() * size_of(dtype));
    convert_floats(values.data(), DType::F32, planes[plane].data(), dtype, values.size());
  }
  return planes;
}

Planes make_piece(const SourceTensor& tensor, const Encoding& encoding, const Update* update, int64_t first,
                  int64_t rows, MergeSums& sums) {
  const auto* format = std::get_if<WeightFormat>(&encoding);
  if (!tensor.is_adapted() && format != nullptr && name_of(*format) == name_of(tensor.format)) {
    return copy_codes(tensor, format->dtype, first, rows);
  }
  std::vector<float> base(static_cast<size_t>(rows * tensor.cols()));
  tensor.read(first, float_rows(base, tensor.cols()));
  if (!tensor.is_adapted()) return encode(base, tensor, encoding, nullptr);

  std::vector<float> change = update != nullptr ? update->rows(first, rows) : std::vector<float>(base.size());
  std::vector<float> merged(base.size());
  std::ranges::transform(base, change, merged.begin(), std::plus());
  if (tensor.restore) {
    const std::vector<float> trained = base;
    tensor.restore(first, base);
    for (size_t i = 0; i < base.size(); ++i) change[i] += trained[i] - base[i];
  }
  Planes planes = encode(merged, tensor, encoding, &merged);
  MergeSums piece;
  for (size_t i = 0; i < base.size(); ++i) {
    const double intended = change[i];
    if (intended == 0 && update == nullptr) continue;  // a row that the adapter left alone
    const double achieved = double{merged[i]} - base[i];
    piece.add({intended * intended, achieved * intended, (achieved - intended) * (achieved - intended), 1});
  }
  sums = piece;
  return planes;
}

// Of `units` equal parts, which are the rows of a matrix or the elements of a vector.
std::vector<std::byte> interleave_heads(const std::vector<std::byte>& bytes, int64_t units, int64_t head) {
  const int64_t size = std::ssize(bytes) / units;
  std::vector<std::byte> result(bytes.size());
  for (int64_t unit = 0; unit < units; ++unit) {
    const int64_t place = unit % head;
    std::memcpy(&result[unit * size], &bytes[(unit - place + place / 2 + place % 2 * (head / 2)) * size], size);
  }
  return result;
}

MergeSums write_tensor(const ConvertSource& source, const OutputTensor& output, const StagedOutput& files,
                       int threads) {
  const SourceTensor& tensor = *output.source;
  std::optional<Update> update;
  if (tensor.update != nullptr) update.emplace(*source.adapter(), tensor);
  const int64_t head = output.interleaved_head;
  const int64_t step = round_up(ceil_div(kPieceValues, tensor.cols()), std::max<int64_t>(head, 1));
  const int64_t pieces = ceil_div(tensor.matrix_rows(), step);  // of each matrix

  std::vector<MergeSums> sums(static_cast<size_t>(tensor.matrices() * pieces));
  parallel_tasks(sums.size(), threads, [&](size_t piece) {
    if (os::stop_requested()) throw Interrupted("stopped while converting; nothing was written");
    const int64_t matrix = static_cast<int64_t>(piece) / pieces;
    const int64_t within = static_cast<int64_t>(piece) % pieces * step;
    const int64_t first = matrix * tensor.matrix_rows() + within;
    const int64_t rows = std::min(step, tensor.matrix_rows() - within);
    Planes planes = make_piece(tensor, output.encoding, update ? &*update : nullptr, first, rows, sums[piece]);
    if (head > 0) planes[0] = interleave_heads(planes[0], tensor.is_matrix() ? rows : tensor.cols(), head);
    for (size_t plane = 0; plane < planes.size(); ++plane) {
      const auto [file, offset] = output.planes.at(output.unstacked != nullptr ? matrix : plane);
      files.write_at({file, offset + (output.unstacked != nullptr ? within : first) * (planes[plane].size() / rows)},
                     planes[plane]);
    }
  });
  MergeSums total;
  for (const MergeSums& piece : sums) total.add(piece);
  return total;
}

// The parts of a fused tensor whose order is not that of their rows. One expert at a time is put together in memory.
MergeSums write_reordered(const ConvertSource& source, std::span<const OutputTensor> parts, const StagedOutput& files,
                          int threads) {
  const SourceTensor& like = *parts.front().source;
  const auto& format = std::get<WeightFormat>(parts.front().encoding);
  std::vector<std::optional<Update>> updates(parts.size());
  for (size_t part = 0; part < parts.size(); ++part) {
    if (parts[part].source->update != nullptr) updates[part].emplace(*source.adapter(), *parts[part].source);
  }
  const int64_t step = ceil_div(kPieceValues, like.cols());
  const auto pieces = static_cast<size_t>(ceil_div(like.matrix_rows(), step));
  Planes fused;
  allocate_in(fused, format, std::ssize(parts) * like.matrix_rows(), like.cols());

  MergeSums total;
  for (int64_t matrix = 0; matrix < like.matrices(); ++matrix) {
    std::vector<MergeSums> sums(parts.size() * pieces);
    parallel_tasks(sums.size(), threads, [&](size_t task) {
      if (os::stop_requested()) throw Interrupted("stopped while converting; nothing was written");
      const OutputTensor& part = parts[task / pieces];
      const std::optional<Update>& update = updates[task / pieces];
      const int64_t within = static_cast<int64_t>(task % pieces) * step;
      const int64_t rows = std::min(step, like.matrix_rows() - within);
      const Planes planes = make_piece(*part.source, format, update ? &*update : nullptr,
                                       matrix * like.matrix_rows() + within, rows, sums[task]);
      ExpertLayout layout = *part.unstacked;
      for (size_t plane = 0; plane < planes.size(); ++plane) {
        // The planes of a quantized matrix are rows of bytes, and never transposed.
        if (format.quantized()) {
          layout.inputs = std::ssize(planes[plane]) / rows;
          layout.transposed = false;
        }
        layout.scatter(layout.is_bias ? within * layout.outputs : within, planes[plane], size_of(format.dtype), 0,
                       fused[plane]);
      }
    });
    for (size_t plane = 0; plane < fused.size(); ++plane) {
      const auto [file, offset] = parts.front().planes.at(plane);
      files.write_at({file, offset + matrix * fused[plane].size()}, fused[plane]);
    }
    for (const MergeSums& piece : sums) total.add(piece);
  }
  return total;
}

}  // namespace

std::string name_of(const Encoding& encoding) {
  if (const auto* format = std::get_if<WeightFormat>(&encoding)) return name_of(*format);
  return std::get<gguf::Type>(encoding) == gguf::Type::Q8_0 ? "q8_0" : "q4_0";
}

MergeQuality write_tensors(const ConvertSource& source, std::span<const OutputTensor> tensors,
                           const StagedOutput& output, int threads, const ConvertProgress& progress) {
  uint64_t total = 0;
  for (const OutputTensor& tensor : tensors) total += static_cast<uint64_t>(tensor.source->count());
  uint64_t done = 0;
  MergeSums sums;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const OutputTensor& tensor = tensors[index];
    const ExpertLayout* layout = tensor.unstacked;
    if (layout == nullptr || !layout->is_reordered()) {
      sums.add(write_tensor(source, tensor, output, threads));
    } else if (layout->part == 0) {
      sums.add(write_reordered(source, tensors.subspan(index, static_cast<size_t>(layout->parts)), output, threads));
    }
    done += static_cast<uint64_t>(tensor.source->count());
    if (progress) progress(done, total);
  }
  return sums.quality();
}

MergeQuality try_merge(const ConvertSource& source, std::span<const SourceTensor> tensors, const Encoding& encoding) {
  MergeSums total;
  for (const SourceTensor& tensor : tensors) {
    if (!tensor.is_adapted()) continue;
    if (os::stop_requested()) throw Interrupted("stopped while converting; nothing was written");
    std::optional<Update> update;
    if (tensor.update != nullptr) update.emplace(*source.adapter(), tensor);
    const int64_t rows = std::min(tensor.matrix_rows(), ceil_div(kPieceValues, tensor.cols()));
    MergeSums sums;
    make_piece(tensor, encoding, update ? &*update : nullptr, 0, rows, sums);
    total.add(sums);
  }
  return total.quality();
}

}  // namespace ferrule
