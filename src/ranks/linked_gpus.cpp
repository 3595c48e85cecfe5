#include "ranks/linked_gpus.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/os.h"
#include "core/progress.h"
#include "core/stopwatch.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

constexpr const char* kSwitch = "FERRULE_NO_NCCL";

// NCCL refuses a GPU that two members have, unless they call their hosts by different names.
std::string name_of(const LinkableGpu* gpu) {
  if (gpu == nullptr || os::environment(kSwitch).value_or("0") != "0") return "";
  return gpu->uuid() + os::environment("NCCL_HOSTID").value_or("");
}

struct Library {
  std::string version;
  std::string trouble;

  void fields(auto& io) { io(version, trouble); }
};

Library load_library() {
  try {
    return {.version = gpu_link_library().version()};
  } catch (const Error& error) {
    return {.trouble = error.what()};
  }
}

// All ranks come to the same list.
std::vector<int> agree_on_members(Group& group, const LinkableGpu* gpu, LinkedGpus::Use use) {
  std::vector<int> members = ranks_to_link(group.exchange(name_of(gpu), Group::Wait::Stoppable), use);
  if (members.empty()) return {};
  const bool is_member = std::ranges::binary_search(members, group.rank());
  const auto libraries = group.exchange(is_member ? load_library() : Library{}, Group::Wait::Stoppable);
  const std::string& version = libraries[members.front()].version;
  for (const int rank : members) {
    const Library& own = libraries[rank];
    if (own.trouble.empty() && own.version == version) continue;
    notice("The GPUs send through host memory, because of {}: {}", group.name_of(rank),
           own.trouble.empty() ? format_text("it has {}, and not {}", own.version, version) : own.trouble);
    return {};
  }
  notice("{} links the GPUs of {} ranks", version, members.size());
  return members;
}

}  // namespace

std::vector<int> ranks_to_link(std::span<const std::string> gpus, LinkedGpus::Use use) {
  const auto is_own = [&](int rank) {
    return rank >= 0 && rank < std::ssize(gpus) && !gpus[rank].empty() &&
           std::ranges::find(gpus, gpus[rank]) - gpus.begin() == rank;
  };
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(gpus); ++rank) {
    if (is_own(rank) && (is_own(rank - 1) || is_own(rank + 1))) ranks.push_back(rank);
  }
  if (use == LinkedGpus::Use::Sums && ranks.size() != gpus.size()) ranks.clear();
  return ranks;
}

LinkedGpus::LinkedGpus(Group& group, Device& device, Use use) : group_(group) {
  const auto* gpu = dynamic_cast<const LinkableGpu*>(&device);
  members_ = agree_on_members(group, gpu, use);
  if (!reaches(group.rank())) return;
  guarded([&] { open(*gpu); });
  connect(device, use);
  group_.gpus = this;
}

LinkedGpus::~LinkedGpus() { group_.gpus = nullptr; }

void LinkedGpus::open(const LinkableGpu& gpu) {
  const GpuLinkLibrary& library = gpu_link_library();
  const bool first = group_.rank() == members_.front();
  const std::string key = first ? library.make_key() : group_.receive<std::string>(members_.front());
  for (size_t member = 1; member < members_.size() && first; ++member) group_.send(members_[member], key);
  link_ = library.open(gpu, key, member_of(group_.rank()), static_cast<int>(members_.size()));
}

// NCCL takes the memory for each way of sending at its first use, and picks the way by the size.
void LinkedGpus::connect(Device& device, Use use) {
  constexpr int64_t kLargest = int64_t{1} << 24;
  const DeviceMemory memory = device.allocate(kLargest * sizeof(float));
  const int rank = group_.rank();
  for (int64_t count = 1; count <= kLargest; count *= 16) {
    const Tensor values{memory.get(), DType::F32, 1, count, count};
    if (use == Use::Sums) {
      start_sum(values);
      copy_from_first(values);
      continue;
    }
    if (reaches(rank - 1)) receive(rank - 1, {&values, 1});
    if (reaches(rank + 1)) send(rank + 1, {&values, 1});
  }
}

bool LinkedGpus::reaches(int rank) const { return std::ranges::binary_search(members_, rank); }

int LinkedGpus::member_of(int rank) const {
  return static_cast<int>(std::ranges::find(members_, rank) - members_.begin());
}

void LinkedGpus::start_sum(const Tensor& values) {
  start([&] { link_->sum(values); });
}

void LinkedGpus::copy_from_first(const Tensor& values) {
  start([&] { link_->copy_from_first(values); });
  finish();
}

void LinkedGpus::send(int to, std::span<const Tensor> tensors) {
  start([&] { link_->transfer({member_of(to), tensors}, {}); });
  finish();
}

void LinkedGpus::receive(int from, std::span<const Tensor> tensors) {
  start([&] { link_->transfer({}, {member_of(from), tensors}); });
  finish();
}

void LinkedGpus::start(const std::function<void()>& work) {
  wait_until([](GpuLink::State state) { return state.takes_work; });
  working_ = true;
  guarded(work);
}

void LinkedGpus::finish() {
  wait_until([](GpuLink::State state) { return state.unfinished == 0; });
  working_ = false;
}

void LinkedGpus::abandon() {
  if (working_) link_.reset();
}

void LinkedGpus::wait_until(const std::function<bool(GpuLink::State)>& reached) {
  if (!link_) throw RankLost("the link between the GPUs was given up");
  guarded([&] {
    size_t unfinished = 0;
    group_.wait_for([&] {
      const GpuLink::State state = link_->poll();
      if (state.unfinished < std::exchange(unfinished, state.unfinished)) note_progress();
      return reached(state);
    });
  });
}

// After any failure NCCL's kernels are ended, since they would hold the GPU for ever.
void LinkedGpus::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (const RankLost&) {
    link_.reset();
    throw;
  } catch (const GroupEnded&) {
    link_.reset();
    throw;
  } catch (const Error& error) {
    link_.reset();
    // The likeliest cause is a lost rank, which the group names in this time.
    group_.wait_for([watch = Stopwatch()] { return watch.seconds() > Watch::kSilenceSeconds + 1; });
    const Fault fault{format_text("{} cannot reach the other GPUs; with {}=1 they send through host memory. {}",
                                  group_.name_of(group_.rank()), kSwitch, error.what())};
    group_.fail(fault);
    throw RankLost("{}", fault.message);
  }
}

}  // namespace ferrule
