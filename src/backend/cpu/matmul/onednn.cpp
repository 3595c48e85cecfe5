#include "backend/cpu/matmul/onednn.h"

#ifdef FERRULE_HAS_ONEDNN

#include <omp.h>

#include <oneapi/dnnl/dnnl.hpp>

#include "core/error.h"

namespace ferrule::cpu {
namespace {

// A step uses a dozen or two shapes, and the next step other ones, since its token count differs.
// Making one takes under a millisecond, so token counts need no buckets.
constexpr int kCachedPrimitives = 48;

// Up to this many rows, reading the weights is most of the work, and our kernel reads them in place.
constexpr int64_t kMostOwnRows = 8;

dnnl::memory::desc describe(const Tensor& tensor, bool transposed = false) {
  using Type = dnnl::memory::data_type;
  const Type type = tensor.dtype == DType::BF16 ? Type::bf16 : Type::f32;
  const int64_t stride = tensor.contiguous() ? tensor.cols : tensor.stride;
  if (transposed) return {{tensor.cols, tensor.rows}, type, dnnl::memory::dims{1, stride}};
  return {{tensor.rows, tensor.cols}, type, dnnl::memory::dims{stride, 1}};
}

bool has_amx() {
  const auto amx = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_amx);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & amx) == amx;
}

class OneDnn final : public ProductLibrary {
 public:
  explicit OneDnn(OneDnnUse use) : use_(use) { dnnl::set_primitive_cache_capacity(kCachedPrimitives); }

  std::string description() const override {
    return format_text("oneDNN {}.{}{}", dnnl::version()->major, dnnl::version()->minor, has_amx() ? " with AMX" : "");
  }

  // A full cache and the paged-in library take 24 MiB with AVX-512; AMX has more kernels for each shape.
  size_t reserve_bytes() const override { return size_t{64} << 20; }

  bool wants(const kernel::Matmul& call) const override {
    if (call.quantized_b) return false;
    if (use_ == OneDnnUse::Always) return call.a.dtype != DType::F16;
    return call.a.dtype == DType::BF16 && call.c.rows > kMostOwnRows;
  }

  // oneDNN's own need jumps about with the shape, so it gets an allowance that does not.
  size_t scratch_bytes(const kernel::Matmul& call, int threads) const override {
    constexpr size_t kLeast = size_t{128} << 10;
    constexpr size_t kMost = size_t{4} << 20;
    return threads * std::min(kMost, kLeast + 4 * (call.a.bytes() + call.b.bytes() + call.c.bytes()));
  }

  bool try_run(const kernel::Matmul& call, int threads, std::byte* scratch) override {
    // On AMX it reads a's rows on to a whole tile and multiplies the excess by zero, which lets a stray NaN in.
    constexpr int64_t kTileDepth = 32;
    if (call.a.dtype == DType::BF16 && !call.transpose_a && call.a.cols % kTileDepth != 0) return false;
    try {
      omp_set_num_threads(threads);
      const dnnl::matmul::primitive_desc plan = plan_for(call);
      // Its other kernels are slow, or allocate as they run.
      if (!plan || !std::string_view(plan.impl_info_str()).starts_with("brg")) return false;
      if (plan.scratchpad_desc().get_size() > scratch_bytes(call, threads)) return false;
      float alpha = call.alpha;
      std::unordered_map<int, dnnl::memory> arguments = {
          {DNNL_ARG_SRC, {plan.src_desc(), engine_, call.a.data}},
          {DNNL_ARG_WEIGHTS, {plan.weights_desc(), engine_, call.b.data}},
          {DNNL_ARG_DST, {plan.dst_desc(), engine_, call.c.data}},
          {DNNL_ARG_SCRATCHPAD, {plan.scratchpad_desc(), engine_, scratch}}};
      if (call.bias) arguments[DNNL_ARG_BIAS] = {plan.bias_desc(), engine_, call.bias.data};
      if (alpha != 1) {
        const dnnl::memory::desc scalar({1}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::x);
        arguments[DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC] = {scalar, engine_, &alpha};
      }
      dnnl::matmul(plan).execute(stream_, arguments);
      stream_.wait();
      return true;
    } catch (const dnnl::error& error) {
      throw Error("oneDNN failed on a product of {} x {}: {}", call.c.rows, call.c.cols, error.what());
    }
  }

 private:
  // Empty if oneDNN has no kernel for it.
  dnnl::matmul::primitive_desc plan_for(const kernel::Matmul& call) const {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
    attributes.set_deterministic(true);
    if (call.alpha != 1) attributes.set_scales_mask(DNNL_ARG_SRC, 0);
    if (call.accumulate) {
      dnnl::post_ops sum;
      sum.append_sum();
      attributes.set_post_ops(sum);
    }
    return {engine_,
            describe(call.a, call.transpose_a),
            describe(call.b, call.transpose_b),
            call.bias ? describe(call.bias) : dnnl::memory::desc(),
            describe(call.c),
            attributes,
            /*allow_empty=*/true};
  }

  OneDnnUse use_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
};

}  // namespace

std::unique_ptr<ProductLibrary> open_onednn(OneDnnUse use) {
  // Highway cannot reach AMX. Without it our tiles are as fast, and need no code for each shape.
  if (use == OneDnnUse::Never || (use == OneDnnUse::WhereFaster && !has_amx())) return nullptr;
  return std::make_unique<OneDnn>(use);
}

}  // namespace ferrule::cpu

#else

std::unique_ptr<ferrule::cpu::ProductLibrary> ferrule::cpu::open_onednn(OneDnnUse /*use*/) { return nullptr; }

#endif
