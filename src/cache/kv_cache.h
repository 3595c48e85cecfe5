#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nn/model.h"

namespace ferrule {

// The numbered blocks of a KV cache, wherever they are.
class CacheBlocks {
 public:
  struct Move {
    int32_t from = 0;
    int32_t to = 0;
  };

  virtual ~CacheBlocks() = default;
  virtual size_t block_bytes() const = 0;
  // These take their turn among the device's work. `host` is shared memory with a row of bytes for each block.
  virtual void copy(Move move) = 0;
  virtual void store(std::span<const Move> moves, const Tensor& host) = 0;
  virtual void restore(std::span<const Move> moves, const Tensor& host) = 0;
};

// The state of a model's token mixers on the device, in blocks of kCacheBlockTokens.
// It knows only how wide each mixer's state is.
class KvCache final : public CacheBlocks {
 public:
  // A `dtype` of uint8 is the quantized cache.
  KvCache(Context& context, std::span<const MixerState> states, DType dtype, int64_t blocks);
  static size_t block_bytes(std::span<const MixerState> states, DType dtype);

  std::span<const Tensor> tensors() const { return tensors_; }
  size_t block_bytes() const override { return block_bytes_; }
  void copy(Move move) override;
  void store(std::span<const Move> moves, const Tensor& host) override;
  void restore(std::span<const Move> moves, const Tensor& host) override;

 private:
  void move_all(std::span<const Move> moves, const Tensor& host_source, const Tensor& host_target);

  Context& context_;
  std::vector<Tensor> tensors_;
  size_t block_bytes_;
  Tensor indices_;
};

}  // namespace ferrule
