#include "placement/loader.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/parallel.h"
#include "core/quantize.h"

namespace ferrule {
namespace {

constexpr size_t kPieceBytes = size_t{1} << 20;
constexpr size_t kStagedPieces = 64;
// Without staging, a wave only bounds the wait for a stop signal.
constexpr size_t kDirectPieces = 256;
constexpr size_t kLongestRun = 16;

struct Piece {
  const RowReader* read;
  int64_t first_row;
  WeightMatrix target;
};

std::vector<Piece> cut_into_pieces(std::span<const Transfer> transfers) {
  std::vector<Piece> pieces;
  for (const auto& [target, read] : transfers) {
    const auto step = static_cast<int64_t>(std::max<size_t>(1, kPieceBytes / row_bytes(target.format, target.cols)));
    for (int64_t first = 0; first < target.rows(); first += step) {
      pieces.push_back({&read, first, target.row_range(first, std::min(step, target.rows() - first))});
    }
  }
  return pieces;
}

std::vector<WeightMatrix> lay_out_staging(std::span<const Piece> wave, std::vector<std::byte>& staging) {
  Arena arena("staging area");
  std::vector<WeightMatrix> matrices;
  const auto lay_out_all = [&] {
    matrices.clear();
    for (const Piece& piece : wave)
      matrices.push_back(take_matrix(arena, piece.target.format, piece.target.rows(), piece.target.cols));
  };
  lay_out_all();
  if (staging.size() < arena.peak()) {
    std::vector<std::byte>().swap(staging);  // first, so that the old and the new are never held together
    staging.resize(arena.peak());
  }
  arena.assign(staging);
  lay_out_all();
  return matrices;
}

}  // namespace

size_t staging_bytes(const DeviceInfo& device, int threads) {
  constexpr size_t kWriterBytes = size_t{8} << 20;
  constexpr size_t kConversionBytes = size_t{640} << 10;  // a thread's
  return kWriterBytes + threads * kConversionBytes + (device.host_addressable ? 0 : kStagedPieces * kPieceBytes);
}

void Loader::load(std::span<const Transfer> transfers, OnStop on_stop) {
  const std::vector<Piece> pieces = cut_into_pieces(transfers);
  const bool direct = device_.info().host_addressable;
  const size_t wave_size = direct ? kDirectPieces : kStagedPieces;
  if (direct) device_.synchronize();
  for (size_t first = 0; first < pieces.size(); first += wave_size) {
    if (on_stop == OnStop::Throw && os::stop_requested())
      throw Interrupted("stopped while loading; nothing was changed");
    const auto wave = std::span(pieces).subspan(first, std::min(wave_size, pieces.size() - first));
    const std::vector<WeightMatrix> staged = direct ? std::vector<WeightMatrix>() : lay_out_staging(wave, staging_);
    // The system reads ahead only for a thread that reads on in order.
    const size_t run = std::clamp<size_t>(wave.size() / (2 * threads_), 1, kLongestRun);
    parallel_tasks(ceil_div(wave.size(), run), threads_, [&](size_t task) {
      for (size_t i = task * run; i < std::min(wave.size(), (task + 1) * run); ++i)
        (*wave[i].read)(wave[i].first_row, direct ? wave[i].target : staged[i]);
    });
    for (size_t i = 0; i < staged.size(); ++i) upload_matrix(device_, wave[i].target, staged[i]);
  }
}

WeightMatrix take_matrix(Arena& arena, const WeightFormat& format, int64_t rows, int64_t cols) {
  return lay_out(format, rows, cols,
                 [&](DType dtype, int64_t height, int64_t width) { return arena.take(dtype, height, width); });
}

void upload_matrix(Device& device, const WeightMatrix& target, const WeightMatrix& source) {
  for (const auto plane : {&WeightMatrix::codes, &WeightMatrix::scales, &WeightMatrix::biases}) {
    if (target.*plane) device.upload(target.*plane, (source.*plane).data);
  }
}

}  // namespace ferrule
