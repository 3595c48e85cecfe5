#include <nccl.h>

#include <deque>

#include "backend/cuda/handles.h"
#include "backend/gpu_link.h"
#include "core/error.h"

// The communicator is non-blocking: a call returns at once, and a thread of NCCL's then puts the work on the stream.
namespace ferrule::cuda {
namespace {

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  throw Error("NCCL failed: {}. {}", ncclGetErrorString(status), ncclGetLastError(nullptr));
}

class NcclLink final : public GpuLink {
 public:
  NcclLink(const LinkableGpu& gpu, const std::string& key, int member, int members)
      : index_(gpu.index()), computing_(static_cast<cudaStream_t>(gpu.stream())) {
    select_gpu(index_);
    stream_ = make_stream();
    ncclUniqueId id{};
    key.copy(id.internal, sizeof(id.internal));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    check_nccl(ncclCommInitRankConfig(&comm, members, id, member, &config));
    comm_.reset(comm);
  }

  State poll() override {
    select_gpu(index_);
    ncclResult_t status = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(comm_.get(), &status));
    check_nccl(status);
    if (status == ncclInProgress) return {false, ends_.size() + 1};
    if (unmarked_) check(cudaEventRecord(ends_.emplace_back(make_event()).get(), stream_.get()), "recording an event");
    unmarked_ = false;
    for (; !ends_.empty(); ends_.pop_front()) {
      const cudaError_t ended = cudaEventQuery(ends_.front().get());
      if (ended == cudaErrorNotReady) break;
      check(ended, "running NCCL's kernels");
    }
    return {true, ends_.size()};
  }

  void sum(const Tensor& values) override {
    follow_computing();
    check_nccl(ncclAllReduce(values.data, values.data, values.count(), ncclFloat, ncclSum, comm_.get(), stream_.get()));
  }

  void copy_from_first(const Tensor& values) override {
    follow_computing();
    check_nccl(ncclBroadcast(values.data, values.data, values.count(), ncclFloat, 0, comm_.get(), stream_.get()));
  }

  void transfer(const Transfer& sent, const Transfer& received) override {
    follow_computing();
    // The group's end reports a failure of any of its calls.
    check_nccl(ncclGroupStart());
    for (const Tensor& tensor : sent.tensors)
      ncclSend(tensor.data, tensor.bytes(), ncclUint8, sent.peer, comm_.get(), stream_.get());
    for (const Tensor& tensor : received.tensors)
      ncclRecv(tensor.data, tensor.bytes(), ncclUint8, received.peer, comm_.get(), stream_.get());
    check_nccl(ncclGroupEnd());
  }

 private:
  void follow_computing() {
    select_gpu(index_);
    const Event computed = make_event();
    check(cudaEventRecord(computed.get(), computing_), "recording an event");
    check(cudaStreamWaitEvent(stream_.get(), computed.get()), "ordering streams");
    unmarked_ = true;
  }

  int index_;
  cudaStream_t computing_;
  Stream stream_;
  std::deque<Event> ends_;
  bool unmarked_ = false;  // the last work has no entry in `ends_` yet
  // Unlike ncclCommDestroy, this does not wait for the other members.
  Owned<ncclComm_t, ncclCommAbort> comm_;
};

class Nccl final : public GpuLinkLibrary {
 public:
  std::string version() const override {
    int code = 0;
    check_nccl(ncclGetVersion(&code));
    return format_text("NCCL {}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  }

  std::string make_key() const override {
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id));
    return {id.internal, sizeof(id.internal)};
  }

  std::unique_ptr<GpuLink> open(const LinkableGpu& gpu, const std::string& key, int member,
                                int members) const override {
    return std::make_unique<NcclLink>(gpu, key, member, members);
  }
};

}  // namespace
}  // namespace ferrule::cuda

extern "C" [[gnu::visibility("default")]] const ferrule::GpuLinkLibrary* ferrule_gpu_link_library() {
  static const ferrule::cuda::Nccl nccl;
  return &nccl;
}
