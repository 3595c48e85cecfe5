#include "placement/spill_file.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/parallel.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

constexpr size_t kRoundBytes = size_t{4} << 20;
constexpr int64_t kTasksPerRound = 16;

}  // namespace

SpillFile::SpillFile(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  const auto path = folder / format_text("ferrule-offload-{}", os::process_id());
  writer_.emplace(path, os::File::Mode::Replace);
  reader_.emplace(path, os::File::Mode::Read);
  std::filesystem::remove(path);
}

// The matrix is written in rounds of rows, each with its planes one after another.
RowReader SpillFile::add(const WeightFormat& format, int64_t rows, int64_t cols, const RowReader& source, int threads) {
  const size_t bytes_per_row = row_bytes(format, cols);
  const auto round_rows = static_cast<int64_t>(ceil_div(kRoundBytes, bytes_per_row));
  const uint64_t start = size_;
  std::vector<std::byte> buffer(static_cast<size_t>(std::min(rows, round_rows)) * bytes_per_row);
  for (int64_t first = 0; first < rows; first += round_rows) {
    if (os::stop_requested()) throw Interrupted("stopped while loading; nothing was changed");
    size_t used = 0;
    const WeightMatrix round =
        lay_out(format, std::min(round_rows, rows - first), cols, [&](DType dtype, int64_t height, int64_t width) {
          const Tensor plane{&buffer[used], dtype, height, width, width};
          used += plane.bytes();
          return plane;
        });
    const int64_t step = ceil_div(round.rows(), kTasksPerRound);
    parallel_tasks(static_cast<size_t>(ceil_div(round.rows(), step)), threads, [&](size_t task) {
      const int64_t row = static_cast<int64_t>(task) * step;
      source(first + row, round.row_range(row, std::min(step, round.rows() - row)));
    });
    writer_->write(std::span(buffer).first(used));
    size_ += used;
  }

  return [=, this](int64_t first_row, const WeightMatrix& target) {
    for (int64_t done = 0; done < target.rows();) {
      const int64_t within = (first_row + done) % round_rows;
      const int64_t round_start = first_row + done - within;
      const WeightMatrix part = target.row_range(done, std::min(target.rows() - done, round_rows - within));
      uint64_t offset = start + round_start * bytes_per_row;
      for (const Tensor& plane : {part.codes, part.scales, part.biases}) {
        const size_t width = static_cast<size_t>(plane.cols) * size_of(plane.dtype);
        reader_->read_at(offset + within * width, {plane.data, plane.bytes()});
        offset += std::min(round_rows, rows - round_start) * width;
      }
      done += part.rows();
    }
  };
}

}  // namespace ferrule
