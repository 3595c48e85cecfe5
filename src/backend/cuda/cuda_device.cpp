#include <algorithm>
#include <cstring>

#include "backend/cuda/kernels.h"
#include "backend/cuda/matmul/blas.h"
#include "backend/cuda/process_memory.h"
#include "backend/cuda/schedule.h"
#include "backend/cuda/slow_paths.h"
#include "backend/cuda/transfers.h"
#include "backend/device.h"
#include "backend/gpu_link.h"
#include "core/error.h"
#include "core/os.h"

namespace ferrule::cuda {
namespace {

// cudaMalloc takes memory from the driver in pages of this size.
constexpr size_t kPageBytes = size_t{2} << 20;

// These three were measured with NVML on an H100, under driver 580 and CUDA 13.0.
constexpr size_t kContextBytes = size_t{520} << 20;
constexpr size_t kReserveBytes = size_t{32} << 20;
constexpr size_t kBytesPerCapturedKernel = size_t{6} << 10;

using GraphProgram = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

std::string version_text(int version) { return format_text("{}.{}", version / 1000, version % 1000 / 10); }

class CudaGraph final : public Graph {
 public:
  CudaGraph(GraphProgram program, int index, cudaStream_t stream)
      : program_(std::move(program)), index_(index), stream_(stream) {}

  void launch() override {
    select_gpu(index_);
    check(cudaGraphLaunch(program_.get(), stream_), "launching a graph");
  }

 private:
  GraphProgram program_;
  int index_;
  cudaStream_t stream_;
};

class CudaDevice final : public Device, public LinkableGpu {
 public:
  CudaDevice(int index, const cudaDeviceProp& properties, Gpu gpu)
      : index_(index),
        uuid_(properties.uuid.bytes, sizeof(properties.uuid.bytes)),
        gpu_(gpu),
        stream_(make_stream()),
        transfers_(stream_.get()) {
    info_ = {.name = format_text("cuda:{}", index),
             .description = format_text("{}, {}, compute capability {}.{}, CUDA {}", properties.name,
                                        format_bytes(properties.totalGlobalMem), properties.major, properties.minor,
                                        version_text(CUDART_VERSION)),
             .memory_pool = format_text("cuda:{}", index),
             .accelerator = true,
             .captures = true,
             .token_bucket = 64,
             .total_bytes = properties.totalGlobalMem,
             .reserve_bytes = kReserveBytes,
             .bytes_per_captured_kernel = kBytesPerCapturedKernel};
    if (properties.integrated != 0) {
      // GB10 and Jetson have no memory of their own.
      info_.memory_pool = kHostPool;
      info_.description += ", sharing the RAM";
    }
    load_blas();
  }

  // Pending copies still use the pinned ring.
  ~CudaDevice() override { cudaStreamSynchronize(stream_.get()); }

  const DeviceInfo& info() const override { return info_; }
  std::string uuid() const override { return uuid_; }
  int index() const override { return index_; }
  void* stream() const override { return stream_.get(); }

  size_t available_bytes() const override {
    // For an integrated GPU, CUDA counts the page cache as used, though the kernel gives it up on demand.
    if (info_.uses_host_pool()) return os::available_memory() / kPageBytes * kPageBytes;
    select_gpu(index_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "reading the free memory");
    return free / kPageBytes * kPageBytes;
  }

  size_t used_bytes() const override {
    // The driver's pages are not part of the resident memory.
    if (info_.uses_host_pool()) return os::resident_memory() + kContextBytes + allocated_bytes_;
    // NVML is slow, and its answer cannot change unless the free memory does.
    if (const size_t available = available_bytes(); available != available_when_reported_) {
      reported_bytes_ = reported_process_bytes(index_);
      available_when_reported_ = available;
    }
    return reported_bytes_.value_or(kContextBytes + allocated_bytes_);
  }

  DeviceMemory allocate(size_t bytes) override {
    select_gpu(index_);
    void* address = nullptr;
    // Where RAM runs out, the system may end a process rather than refuse the pages.
    const size_t most = info_.uses_host_pool() ? available_bytes() : info_.total_bytes;
    const cudaError_t status =
        bytes > most ? cudaErrorMemoryAllocation : cudaMalloc(&address, std::max<size_t>(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      const size_t available = available_bytes();
      throw MemoryError(format_text("{} cannot give {}: only {} of its {} are free", info_.name, format_bytes(bytes),
                                    format_bytes(available), format_bytes(info_.total_bytes)),
                        bytes, available);
    }
    check(status, "allocating memory");
    allocated_bytes_ += bytes;
    DeviceMemory memory(static_cast<std::byte*>(address), [this, bytes](std::byte* data) {
      cudaStreamSynchronize(stream_.get());
      cudaFree(data);
      allocated_bytes_ -= bytes;
    });
    check(cudaMemsetAsync(address, 0, bytes, stream_.get()), "zeroing memory");
    return memory;
  }

  // With unified addressing, kernels reach pinned memory at the host's address.
  DeviceMemory allocate_shared(size_t bytes) override {
    select_gpu(index_);
    // The system may end the process rather than refuse pages that it lacks.
    const size_t available = os::available_memory();
    void* address = nullptr;
    const cudaError_t status = bytes > available
                                   ? cudaErrorMemoryAllocation
                                   : cudaHostAlloc(&address, std::max<size_t>(bytes, 1), cudaHostAllocMapped);
    if (status == cudaErrorMemoryAllocation || status == cudaErrorOperatingSystem) {
      cudaGetLastError();
      throw MemoryError(format_text("cannot pin {} of host memory for {}: {} is available", format_bytes(bytes),
                                    info_.name, format_bytes(available)),
                        bytes, available);
    }
    check(status, "pinning host memory");
    std::memset(address, 0, bytes);
    return {static_cast<std::byte*>(address), [this](std::byte* data) {
              cudaStreamSynchronize(stream_.get());
              cudaFreeHost(data);
            }};
  }

  void upload(const Tensor& target, const void* source) override {
    select_gpu(index_);
    transfers_.upload(target.data, static_cast<const std::byte*>(source), target.bytes());
  }

  void download(void* target, const Tensor& source) override {
    select_gpu(index_);
    transfers_.download(static_cast<std::byte*>(target), source.data, source.bytes());
  }

  size_t scratch_bytes(const Kernel& call) const override { return scratch_bytes_of(call); }
  std::string slow_path(const Kernel& call) const override { return slow_path_of(call); }

  void run(std::span<const Kernel> calls, std::span<std::byte> scratch) override {
    select_gpu(index_);
    enqueue_all({.gpu = gpu_, .stream = stream_.get(), .blas = &blas_, .scratch = scratch}, calls);
  }

  std::unique_ptr<Graph> capture(std::span<const Kernel> calls, std::span<std::byte> scratch) override {
    try {
      cudaGraphExec_t handle = nullptr;
      check(cudaGraphInstantiate(&handle, record(calls, scratch).get()), "instantiating a graph");
      GraphProgram program(handle);
      // Takes the graph's memory now, and spares its first launch the delay.
      check(cudaGraphUpload(handle, stream_.get()), "uploading a graph");
      return std::make_unique<CudaGraph>(std::move(program), index_, stream_.get());
    } catch (const Error& error) {
      throw CaptureError("{}", error.what());
    }
  }

  void synchronize() override {
    select_gpu(index_);
    check(cudaStreamSynchronize(stream_.get()), "running kernels");
  }

 private:
  // cuBLASLt loads itself during its first product. Doing that now keeps the pause out of the first request, and
  // puts its memory into used_bytes() before a job is planned.
  void load_blas() {
    constexpr int64_t kSide = 1024;
    const DeviceMemory memory = allocate(Blas::kWorkspaceBytes + 2 * kSide * kSide * size_of(DType::BF16));
    const Tensor both{memory.get() + Blas::kWorkspaceBytes, DType::BF16, 2 * kSide, kSide, kSide};
    const Tensor input = both.row_range(0, kSide);
    blas_.multiply({.a = input, .b = input, .c = both.row_range(kSide, kSide), .transpose_b = true}, memory.get(),
                   stream_.get());
  }

  Owned<cudaGraph_t, cudaGraphDestroy> record(std::span<const Kernel> calls, std::span<std::byte> scratch) {
    select_gpu(index_);
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "starting a capture");
    cudaGraph_t graph = nullptr;
    try {
      run(calls, scratch);
    } catch (...) {
      if (cudaStreamEndCapture(stream_.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    check(cudaStreamEndCapture(stream_.get(), &graph), "ending a capture");
    return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
  }

  int index_;
  std::string uuid_;
  Gpu gpu_;
  DeviceInfo info_;
  Stream stream_;
  Transfers transfers_;
  Blas blas_;
  size_t allocated_bytes_ = 0;
  mutable std::optional<size_t> reported_bytes_;
  mutable std::optional<size_t> available_when_reported_;
};

void require_gpu(int index) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "looking for the driver");
  if (driver == 0) throw InputError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    throw InputError(
        "the NVIDIA driver supports CUDA {}, but this build needs {}; update the driver, or build with an "
        "older toolkit",
        version_text(driver), version_text(CUDART_VERSION));
  }
  if (status == cudaErrorNoDevice) throw InputError("the NVIDIA driver sees no GPU");
  check(status, "looking for GPUs");
  if (index >= count) throw InputError("there is no cuda:{}; the last GPU is cuda:{}", index, count - 1);
}

std::unique_ptr<Device> open(int index) {
  require_gpu(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
  if (properties.major < 8) {
    throw InputError("the {} has compute capability {}.{}, and Ferrule needs 8.0 (Ampere) or later", properties.name,
                     properties.major, properties.minor);
  }
  select_gpu(index);
  std::optional<Gpu> gpu = probe_gpu(properties);
  if (!gpu) {
    throw InputError(
        "this build has no code for the {0} (compute capability {1}.{2}); build it with "
        "-DFERRULE_CUDA_ARCHITECTURES={1}{2}",
        properties.name, properties.major, properties.minor);
  }
  // Lets a Hopper GPU test the kernels that all others run.
  if (os::environment("FERRULE_CUDA_PORTABLE").value_or("0") != "0") gpu->hopper = false;
  // Lets any GPU test the one budget of those that share the RAM.
  if (os::environment("FERRULE_CUDA_INTEGRATED").value_or("0") != "0") properties.integrated = 1;
  return std::make_unique<CudaDevice>(index, properties, *gpu);
}

}  // namespace
}  // namespace ferrule::cuda

extern "C" [[gnu::visibility("default")]] ferrule::Device* ferrule_open_cuda_device(int index) {
  try {
    return ferrule::cuda::open(index).release();
  } catch (const ferrule::Error& error) {
    // Whatever keeps a GPU from opening, the cure is to name another device.
    throw ferrule::InputError("{}", error.what());
  }
}
