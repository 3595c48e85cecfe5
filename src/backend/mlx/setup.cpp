#include "backend/mlx/setup.h"

#include <mlx/backend/metal/metal.h>
#include <mlx/config.h>
#include <mlx/memory.h>
#include <mlx/version.h>

#include <algorithm>
#include <charconv>

#include "backend/mlx/buffers.h"
#include "core/error.h"
#include "core/os.h"

namespace ferrule::mlx {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

// Patch releases of MLX change its C++ interface.
void check_version() {
  const std::string built = format_text("{}.{}.{}", MLX_VERSION_MAJOR, MLX_VERSION_MINOR, MLX_VERSION_PATCH);
  if (built != mx::version()) throw InputError("this build needs MLX {}, but {} was loaded", built, mx::version());
}

bool has_metal_gpu() { return mx::metal::is_available() && mx::device_count(mx::Device::gpu) > 0; }

void read_environment(Options& options) {
  if (const auto kernels = os::environment("FERRULE_MLX_KERNELS")) {
    if (*kernels != "ops") throw InputError("FERRULE_MLX_KERNELS is '{}'; set it to ops, or unset it", *kernels);
    options.own_kernels = false;
  }
  if (const auto fuse = os::environment("FERRULE_MLX_FUSE")) options.fuse = *fuse != "0";
  if (const auto text = os::environment("FERRULE_MLX_BATCH_BYTES")) {
    const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), options.batch_bytes);
    if (error != std::errc() || *end != '\0' || options.batch_bytes == 0 || options.batch_bytes > 1024 * kMiB)
      throw InputError("FERRULE_MLX_BATCH_BYTES is '{}', but must be a number from 1 to {}", *text, 1024 * kMiB);
  }
  options.trace_file = os::environment("FERRULE_MLX_TRACE").value_or("");
}

void describe_gpu(DeviceInfo& info) {
  const mx::Device gpu(mx::Device::gpu);
  const auto& facts = mx::device_info(gpu);
  info.description = format_text("{}, Metal, MLX {}", std::get<std::string>(facts.at("device_name")), mx::version());
  info.accelerator = true;
  info.total_bytes = std::get<size_t>(facts.at("max_recommended_working_set_size"));
  // Metal rounds a buffer up to whole pages.
  info.largest_allocation = std::get<size_t>(facts.at("max_buffer_length")) - kMiB;
}

// Streams last as long as the process.
mx::Stream shared_stream(mx::Device device) {
  static const mx::Stream stream = mx::new_thread_unsafe_stream(device);
  return stream;
}

}  // namespace

Setup set_up(int index, bool needs_gpu, const DeviceInfo& cpu) {
  check_version();
  if (index != 0) throw InputError("there is no mlx:{}; MLX has one device", index);
  const bool metal = has_metal_gpu();
  if (needs_gpu && !metal) throw InputError("MLX finds no Metal GPU");

  DeviceInfo info{
      .name = "mlx:0",
      .description = format_text("MLX {} on its CPU back end, which is slow and meant for tests", mx::version()),
      .memory_pool = std::string(kHostPool),
      .host_addressable = true,
      .total_bytes = cpu.total_bytes};
  if (metal) describe_gpu(info);
  Options options{.metal = metal,
                  .fuse = metal,
                  .batch_bytes = metal ? std::clamp(info.total_bytes / 64, 64 * kMiB, 512 * kMiB) : 32 * kMiB};
  read_environment(options);

  // Else an M5 multiplies float32 with 10 bits of mantissa.
  mx::config::update("MLX_ENABLE_TF32", 0);
  // Freed arrays that MLX keeps for reuse.
  const size_t cache_bytes = options.batch_bytes;
  mx::set_cache_limit(cache_bytes);
  // Else macOS may compress or page out weights between two tokens.
  if (metal) mx::set_wired_limit(info.total_bytes);
  // MLX's code, the graphs of two batches, and on Metal an allowance for compiled pipelines and command buffers.
  info.reserve_bytes = cpu.reserve_bytes + cache_bytes + (metal ? 256 : 24) * kMiB;
  return {options, info, shared_stream(metal ? mx::Device::gpu : mx::Device::cpu)};
}

}  // namespace ferrule::mlx
