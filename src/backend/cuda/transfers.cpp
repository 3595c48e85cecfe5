#include "backend/cuda/transfers.h"

#include <algorithm>
#include <cstring>

#include "backend/cuda/context.h"

namespace ferrule::cuda {

Transfers::Transfers(cudaStream_t stream) : stream_(stream) {
  void* ring = nullptr;
  check(cudaMallocHost(&ring, kSegments * kSegmentBytes), "pinning host memory");
  ring_.reset(static_cast<std::byte*>(ring));
  std::ranges::generate(drained_, make_event);
}

std::byte* Transfers::take(size_t bytes) {
  if (used_ + bytes > kSegmentBytes) {
    check(cudaEventRecord(drained_[segment_].get(), stream_), "recording an event");
    segment_ = (segment_ + 1) % kSegments;
    used_ = 0;
    check(cudaEventSynchronize(drained_[segment_].get()), "waiting for a copy");
  }
  std::byte* place = ring_.get() + segment_ * kSegmentBytes + used_;
  used_ += round_up<size_t>(bytes, 256);
  return place;
}

void Transfers::upload(std::byte* target, const std::byte* source, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kSegmentBytes) {
    const size_t length = std::min(bytes - done, kSegmentBytes);
    std::byte* pinned = take(length);
    std::memcpy(pinned, source + done, length);
    check(cudaMemcpyAsync(target + done, pinned, length, cudaMemcpyHostToDevice, stream_), "copying to the GPU");
  }
}

void Transfers::download(std::byte* target, const std::byte* source, size_t bytes) {
  for (size_t done = 0; done < bytes; done += kSegmentBytes) {
    const size_t length = std::min(bytes - done, kSegmentBytes);
    std::byte* pinned = take(length);
    check(cudaMemcpyAsync(pinned, source + done, length, cudaMemcpyDeviceToHost, stream_), "copying from the GPU");
    check(cudaStreamSynchronize(stream_), "running kernels");
    std::memcpy(target + done, pinned, length);
  }
}

}  // namespace ferrule::cuda
