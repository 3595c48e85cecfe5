#pragma once

#include <cuda_fp8.h>

#include <bit>
#include <limits>

#include "backend/cuda/matmul/products.cuh"
#include "backend/cuda/matmul/quantized.h"
#include "backend/cuda/tiles.cuh"

// Decoding weights in registers, on their way to the tensor cores.
//
// A lane reads a strip: 16 bytes of one row, which share a scale. A dot product may take its terms in any order, so
// the strips of four neighbouring lanes, a span, serve as a row of several left factors just as they are. Only the
// tokens, the right factor, have to be put in the matching order.
namespace ferrule::cuda::quantized {

constexpr int kSpanStrips = 4;
constexpr int kTileTokens = 8;

struct Strip {
  uint4 codes;
  uint32_t scale;  // as stored
  uint32_t bias;
};

// A matrix as one list of strips.
struct Strips {
  const uint4* codes;
  const std::byte* scales;
  const std::byte* biases;
  DType scale_type;
  int rows;
  int row_strips;
  int group_shift;  // from the index of a strip to that of its scale
  bool constant;
};

inline Strips strips_of(const Context& context, const WeightMatrix& matrix) {
  return {.codes = matrix.codes.as<uint4>(),
          .scales = matrix.scales.data,
          .biases = matrix.biases.data,
          .scale_type = matrix.format.dtype,
          .rows = static_cast<int>(matrix.rows()),
          .row_strips = static_cast<int>(matrix.codes.cols / sizeof(uint4)),
          .group_shift = std::countr_zero(matrix.format.group * matrix.format.bits / 8 / sizeof(uint4)),
          .constant = context.is_constant(matrix.codes) && context.is_constant(matrix.scales) &&
                      context.is_constant(matrix.biases)};
}

// Past the end of the row it repeats the last strip, for which the tokens must hold zeros.
__device__ inline uint32_t strip_index(const Strips& strips, int row, int col) {
  return row * strips.row_strips + min(col, strips.row_strips - 1);
}

template <class Decoder>
__device__ void read_scaling(const Strips& strips, uint32_t index, Strip& strip) {
  using Scale = typename Decoder::Scale;
  strip.scale = reinterpret_cast<const Scale*>(strips.scales)[index >> strips.group_shift];
  if constexpr (Decoder::kAffine) {
    strip.bias = reinterpret_cast<const Scale*>(strips.biases)[index >> strips.group_shift];
  }
}

template <class Decoder>
__device__ Strip read_strip(const Strips& strips, int row, int col) {
  const uint32_t index = strip_index(strips, row, col);
  Strip strip{};
  // Read once, and soon followed by its neighbours.
  asm volatile("ld.global.cs.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(strip.codes.x), "=r"(strip.codes.y), "=r"(strip.codes.z), "=r"(strip.codes.w)
               : "l"(strips.codes + index));
  read_scaling<Decoder>(strips, index, strip);
  return strip;
}

__device__ inline uint32_t word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

template <class Pair>
__device__ Pair as_pair(uint32_t bits) {
  return *reinterpret_cast<const Pair*>(&bits);
}

template <class Pair>
__device__ uint32_t bits_of(const Pair& pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <class Pair>
__device__ Pair twice(uint32_t bits) {
  return as_pair<Pair>(__byte_perm(bits, 0, 0x1010));
}

// The order in which masks take nibbles from a word: (0, 4), (1, 5), (2, 6), (3, 7).
__device__ inline uint4 interleaved(const uint4& pack) {
  return {__byte_perm(pack.x, pack.z, 0x5410), __byte_perm(pack.x, pack.z, 0x7632), __byte_perm(pack.y, pack.w, 0x5410),
          __byte_perm(pack.y, pack.w, 0x7632)};
}

// The last bit of 2^23 counts one, and converting an integer would be slower.
__device__ inline float byte_value(uint32_t word, int byte) {
  return __uint_as_float(__byte_perm(word, __float_as_uint(0x1p23F), 0x7440 + byte)) - 0x1p23F;
}

// A decoder is made from a strip, which holds kPacks packs. pair(pack, i) gives two weights of a pack, in an order
// that arranged() also gives to a pack of a token.

// Affine 4-bit codes whose scales have the type of the product.
template <class T>
class NibbleDecoder {
  using Pair = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;

 public:
  using Type = T;
  using Scale = uint16_t;
  static constexpr bool kAffine = true;
  static constexpr int kPacks = 4;

  __device__ NibbleDecoder(const Strip& strip, DType)
      : codes_(strip.codes), scale_(twice<Pair>(strip.scale)), bias_(twice<Pair>(strip.bias)) {}

  __device__ static uint4 arranged(const uint4& pack) { return interleaved(pack); }

  __device__ uint32_t pair(int pack, int i) const { return decoded(word_of(codes_, pack) >> 4 * i, scale_, bias_); }

  // Of nibbles 0 and 4.
  __device__ static uint32_t decoded(uint32_t word, Pair scales, Pair biases) {
    // 128 or 1024, whose last bit counts one.
    constexpr uint32_t kBase = std::is_same_v<T, Bf16> ? 0x43004300 : 0x64006400;
    uint32_t raised = 0;
    // (a & b) | c. Spelled that way it takes two instructions.
    asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(raised) : "r"(word), "n"(kBase));
    return bits_of(__hfma2(as_pair<Pair>(raised) - as_pair<Pair>(kBase), scales, biases));
  }

 private:
  uint4 codes_;
  Pair scale_;
  Pair bias_;
};

// Affine 4-bit or 8-bit codes with scales of either 16-bit type, by way of float32.
template <class T, int Bits>
class AffineDecoder {
 public:
  using Type = T;
  using Scale = uint16_t;
  static constexpr bool kAffine = true;
  static constexpr int kPacks = 16 / Bits;

  __device__ AffineDecoder(const Strip& strip, DType scale_type)
      : codes_(strip.codes), scale_(half_value(strip.scale, scale_type)), bias_(half_value(strip.bias, scale_type)) {}

  __device__ static uint4 arranged(const uint4& pack) { return pack; }

  __device__ uint32_t pair(int pack, int i) const {
    if constexpr (Bits == 8) {
      const uint32_t word = i < 2 ? word_of(codes_, 2 * pack) : word_of(codes_, 2 * pack + 1);
      return pair_of<T>(weight(word, i % 2 * 2), weight(word, i % 2 * 2 + 1));
    } else {
      const uint32_t word = word_of(codes_, pack);
      return pair_of<T>(weight(word & 0x0F0F0F0F, i), weight(word >> 4 & 0x0F0F0F0F, i));
    }
  }

 private:
  __device__ float weight(uint32_t word, int byte) const { return fmaf(byte_value(word, byte), scale_, bias_); }

  uint4 codes_;
  float scale_;
  float bias_;
};

// By way of bfloat16, which holds every scale and weight exactly.
template <class T>
class MxFp4Decoder {
  using Pair = __nv_bfloat162;

 public:
  using Type = T;
  using Scale = uint8_t;
  static constexpr bool kAffine = false;
  static constexpr int kPacks = 4;

  __device__ MxFp4Decoder(const Strip& strip, DType)
      : codes_(strip.codes), scale_(as_pair<Pair>(scale_bits(strip.scale) * 0x10001)) {}

  __device__ static uint4 arranged(const uint4& pack) { return interleaved(pack); }

  __device__ uint32_t pair(int pack, int i) const {
    return decoded(word_of(codes_, pack) >> i / 2 * 8, i % 2 * 4, scale_);
  }

  // e8m0_value() without branches. The first mantissa bit makes 2^-127 of code 0, and NaN of code 255.
  __device__ static uint32_t scale_bits(uint32_t code) { return code << 7 | (code - 1 >= 254 ? 0x40 : 0); }

  // Of nibbles 0 and 4, or with a shift of 4 of nibbles 1 and 5.
  __device__ static uint32_t decoded(uint32_t word, int shift, Pair scales) {
    // The product holds each nibble twice: once with its sign in place, once with its exponent and mantissa.
    const uint32_t nibbles = word & 0x000F000FU << shift;
    const uint32_t tiny = nibbles * (0x1040U >> shift) & 0x81C081C0;
    constexpr uint32_t kRebias = 0x7E807E80;  // 2^126
    const Pair weights = as_pair<Pair>(tiny) * as_pair<Pair>(kRebias) * scales;
    return std::is_same_v<T, Bf16> ? bits_of(weights) : pair_of<T>(__low2float(weights), __high2float(weights));
  }

 private:
  uint4 codes_;
  Pair scale_;
};

template <class T>
class BlockFp8Decoder {
 public:
  using Type = T;
  using Scale = uint32_t;
  static constexpr bool kAffine = false;
  static constexpr int kPacks = 2;

  __device__ BlockFp8Decoder(const Strip& strip, DType)
      : codes_(strip.codes), scale_(std::bit_cast<float>(strip.scale)) {}

  __device__ static uint4 arranged(const uint4& pack) { return pack; }

  __device__ uint32_t pair(int pack, int i) const {
    const uint32_t word = i < 2 ? word_of(codes_, 2 * pack) : word_of(codes_, 2 * pack + 1);
    const float2 elements = __half22float2(__nv_cvt_fp8x2_to_halfraw2(word >> i % 2 * 16, __NV_E4M3));
    return pair_of<T>(elements.x * scale_, elements.y * scale_);
  }

 private:
  uint4 codes_;
  float scale_;
};

// Calls `body` with the std::type_identity of the decoder, if has_decoder().
template <class Body>
void with_decoder(const kernel::Matmul& call, Body body) {
  const WeightFormat& format = call.quantized_b.format;
  with_half(call.a.dtype, [&]<class T>(T) {
    if (format.mode == Quantization::MxFp4) return body(std::type_identity<MxFp4Decoder<T>>{});
    if (format.mode == Quantization::BlockFp8) return body(std::type_identity<BlockFp8Decoder<T>>{});
    if (format.bits == 8) return body(std::type_identity<AffineDecoder<T, 8>>{});
    if (format.dtype != call.a.dtype) return body(std::type_identity<AffineDecoder<T, 4>>{});
    return body(std::type_identity<NibbleDecoder<T>>{});
  });
}

inline bool has_decoder(const kernel::Matmul& call) {
  const WeightMatrix& matrix = call.quantized_b;
  const WeightFormat& format = matrix.format;
  const bool is_affine = format.mode == Quantization::Affine && (format.bits == 4 || format.bits == 8) &&
                         format.group >= 32 && is_half(format.dtype);
  const bool is_block_fp8 = format.mode == Quantization::BlockFp8 && matrix.cols % format.group == 0;
  return (is_affine || is_block_fp8 || format.mode == Quantization::MxFp4) && call.transpose_b &&
         is_half(call.a.dtype) && packed(call.a, matrix.codes) &&
         matrix.codes.bytes() / sizeof(uint4) <= std::numeric_limits<int>::max();
}

// One pack from each of a lane's two rows, which lie 8 apart, as two left factors.
template <class Decoder>
struct Factors {
  Left first;
  Left second;

  __device__ Factors(const Decoder& upper, const Decoder& lower, int pack)
      : first{upper.pair(pack, 0), lower.pair(pack, 0), upper.pair(pack, 1), lower.pair(pack, 1)},
        second{upper.pair(pack, 2), lower.pair(pack, 2), upper.pair(pack, 3), lower.pair(pack, 3)} {}

  // Sum i belongs to row Sums::row(i) of the weights, and to token Sums::col(i).
  __device__ void multiply_add(float (&sums)[4], const uint4& arranged) const {
    multiply_add_half<typename Decoder::Type>(sums, first, arranged.x, arranged.y);
    multiply_add_half<typename Decoder::Type>(sums, second, arranged.z, arranged.w);
  }
};

}  // namespace ferrule::cuda::quantized
