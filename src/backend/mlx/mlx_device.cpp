#include <mlx/memory.h>

#include <cstring>
#include <mutex>

#include "backend/mlx/kernels.h"
#include "backend/mlx/probe.h"
#include "backend/mlx/setup.h"
#include "backend/open_device.h"
#include "core/error.h"

namespace ferrule::mlx {
namespace {

template <class Call, class... Others>
constexpr bool kIsOneOf = (std::is_same_v<Call, Others> || ...);

template <class Call>
constexpr bool kRunsOnMlx = std::is_same_v<Call, kernel::LoraBackward> ||
                            requires(const Call& call, LazyMemory& memory) { mlx::run(call, memory); };

// What a user is told about a call that the CPU runs. Nothing for those that come once in a step, outside the layers.
template <class Call>
constexpr std::string_view fallback_subject() {
  using namespace kernel;
  if (kIsOneOf<Call, SampleTokens, SumSquares, AdamW, NumberUnits>) return {};
  if (kIsOneOf<Call, SelectiveScan, SelectiveScanBackward>) return "Mamba-2's selective scan";
  if (kIsOneOf<Call, HeadMatmul, StoreKeyRows, ChooseKeys, LatentAttention, LatentAttentionBackward>)
    return "latent attention";
  return "a kernel of this model";
}

bool runs_on_mlx(const Kernel& call) {
  return std::visit([]<class Call>(const Call&) { return kRunsOnMlx<Call>; }, call);
}

class MlxDevice final : public Device {
 public:
  MlxDevice(Setup setup, AcceleratorHost& host)
      : info_(std::move(setup.info)),
        stream_(setup.stream),
        cpu_(std::move(host.cpu)),
        memory_(std::move(setup.options), host.note_progress) {
    const std::string problem =
        memory_.options().own_kernels ? probe_own_kernels(*this, *cpu_) : "FERRULE_MLX_KERNELS is ops";
    if (problem.empty()) return;
    memory_.give_up_own_kernels();
    info_.description += format_text(", without Ferrule's Metal kernels ({})", problem);
  }
  ~MlxDevice() override { use_stream(); }

  const DeviceInfo& info() const override { return info_; }
  size_t used_bytes() const override { return cpu_->used_bytes(); }
  size_t available_bytes() const override {
    return std::min(cpu_->available_bytes(), info_.total_bytes - std::min(info_.total_bytes, mx::get_active_memory()));
  }

  DeviceMemory allocate(size_t bytes) override {
    DeviceMemory memory = allocate_to_fill(bytes);
    std::memset(memory.get(), 0, bytes);
    return memory;
  }

  DeviceMemory allocate_to_fill(size_t bytes) override {
    // The system may promise pages that it lacks, and then end the process when they are touched.
    constexpr size_t kWorthAsking = size_t{16} << 20;
    const std::scoped_lock lock(mutex_);
    std::byte* memory =
        bytes < kWorthAsking || bytes <= available_bytes() ? memory_.buffers().allocate(bytes) : nullptr;
    if (memory == nullptr) {
      const size_t available = available_bytes();
      throw MemoryError(format_text("cannot reserve {} on {}: {} is available", format_bytes(bytes), info_.name,
                                    format_bytes(available)),
                        bytes, available);
    }
    return {memory, [this](std::byte* own) { release(own); }};
  }

  void upload(const Tensor& target, const void* source) override {
    synchronize();
    std::memcpy(target.data, source, target.bytes());
  }

  void download(void* target, const Tensor& source) override {
    synchronize();
    std::memcpy(target, source.data, source.bytes());
  }

  size_t scratch_bytes(const Kernel& call) const override {
    if (const auto* backward = std::get_if<kernel::LoraBackward>(&call)) return backward->low.bytes();
    return runs_on_mlx(call) ? 0 : cpu_->scratch_bytes(call);
  }

  // Two batches exist at a time.
  size_t temporary_bytes(const Kernel& call) const override {
    const Options& options = memory_.options();
    use_stream();
    const auto fixed = [&](const auto& one) -> size_t {
      if constexpr (requires { fixed_bytes(one, options); }) return fixed_bytes(one, options);
      return 0;
    };
    return 2 * (options.batch_bytes + std::visit(fixed, call));
  }

  std::string slow_path(const Kernel& call) const override {
    const Options& options = memory_.options();
    use_stream();
    const auto reason = [&]<class Call>(const Call& one) -> std::string {
      if constexpr (requires { mlx::slow_path(one, options); }) return mlx::slow_path(one, options);
      if (kRunsOnMlx<Call> || fallback_subject<Call>().empty()) return {};
      return format_text("{} runs on the CPU, which waits for the GPU in each such layer", fallback_subject<Call>());
    };
    return std::visit(reason, call);
  }

  void run(std::span<const Kernel> calls, std::span<std::byte> scratch) override {
    for (const Kernel& call : calls) {
      if (const size_t needed = scratch_bytes(call); needed > scratch.size()) {
        throw Error("a kernel needs {} of scratch memory, but has {}", format_bytes(needed),
                    format_bytes(scratch.size()));
      }
    }
    guarded([&] {
      run_cpu_calls();
      cpu_scratch_ = scratch;
      for (const Kernel& call : calls) std::visit([&](const auto& one) { enqueue(one, scratch.data()); }, call);
      // A list that ends on the CPU, as with sampling, returns while the GPU works.
      if (!cpu_calls_.empty()) memory_.store_pending();
    });
  }

  std::unique_ptr<Graph> capture(std::span<const Kernel> /*calls*/, std::span<std::byte> /*scratch*/) override {
    throw CaptureError("MLX builds its graph anew for each step, and captures none");
  }

  void synchronize() override {
    guarded([&] {
      memory_.finish();
      run_cpu_calls();
    });
  }

 private:
  // MLX's ops go to the calling thread's default stream.
  void use_stream() const {
    mx::set_default_device(stream_.device);
    mx::set_default_stream(stream_);
  }

  // A thread that prefetches experts also synchronizes, hence the lock.
  void guarded(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    use_stream();
    try {
      work();
    } catch (const std::exception& error) {
      cpu_calls_.clear();
      memory_.abandon();
      if (dynamic_cast<const Error*>(&error) != nullptr) throw;
      throw Error("MLX failed: {}", error.what());
    }
  }

  template <class Call>
  void enqueue(const Call& call, [[maybe_unused]] std::byte* scratch) {
    if constexpr (kRunsOnMlx<Call>) {
      run_cpu_calls();
      memory_.begin_call();
      if constexpr (std::is_same_v<Call, kernel::LoraBackward>) {
        mlx::run(call, memory_, scratch);
      } else {
        mlx::run(call, memory_);
      }
    } else {
      cpu_calls_.emplace_back(call);
    }
  }

  void run_cpu_calls() {
    if (cpu_calls_.empty()) return;
    memory_.finish();
    cpu_->run(std::exchange(cpu_calls_, {}), cpu_scratch_);
  }

  void release(std::byte* memory) noexcept {
    try {
      synchronize();
    } catch (const std::exception&) {
      // A deleter cannot throw, and the work is lost, so the next use of the device fails instead.
      failure_ = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    memory_.buffers().release(memory);
  }

  DeviceInfo info_;
  mx::Stream stream_;
  std::unique_ptr<Device> cpu_;
  LazyMemory memory_;
  std::vector<Kernel> cpu_calls_;  // they follow all of MLX's work, and run when something needs them
  std::span<std::byte> cpu_scratch_;
  std::exception_ptr failure_;
  std::mutex mutex_;
};

}  // namespace
}  // namespace ferrule::mlx

extern "C" ferrule::Device* ferrule_open_mlx_device(int index, ferrule::AcceleratorHost& host) {
  using namespace ferrule;
  try {
    return new ferrule::mlx::MlxDevice(ferrule::mlx::set_up(index, host.needs_gpu, host.cpu->info()), host);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw InputError("MLX does not start: {}", error.what());
  }
}
