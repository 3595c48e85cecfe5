#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/device.h"
#include "backend/gpu_link.h"

namespace ferrule {

class Group;

// The ranks of a group whose GPUs are linked by NCCL, so that tensors need not pass through their hosts. The group
// watches over every wait, which may throw RankLost.
class LinkedGpus {
 public:
  enum class Use : uint8_t {
    Sums,        // among all ranks, so none is linked unless all are
    Neighbours,  // from each rank to the next
  };

  // All ranks do this together, before they plan their memory. Until it ends, it is the group's `gpus`, if this rank
  // is linked at all.
  LinkedGpus(Group& group, Device& device, Use use);
  LinkedGpus(const LinkedGpus&) = delete;
  LinkedGpus& operator=(const LinkedGpus&) = delete;
  ~LinkedGpus();

  bool reaches(int rank) const;

  // The values are in use until finish() or abandon().
  void start_sum(const Tensor& values);
  void finish();
  // After this, if there was unfinished work, nothing more can be exchanged.
  void abandon();

  // These wait until they are done.
  void copy_from_first(const Tensor& values);
  void send(int to, std::span<const Tensor> tensors);
  void receive(int from, std::span<const Tensor> tensors);

 private:
  void open(const LinkableGpu& gpu);
  void connect(Device& device, Use use);
  int member_of(int rank) const;
  void start(const std::function<void()>& work);
  void wait_until(const std::function<bool(GpuLink::State)>& reached);
  void guarded(const std::function<void()>& work);

  Group& group_;
  std::vector<int> members_;
  std::unique_ptr<GpuLink> link_;
  bool working_ = false;
};

// The ranks that can be linked, given each one's GPU, or no name where it has none that can.
std::vector<int> ranks_to_link(std::span<const std::string> gpus, LinkedGpus::Use use);

}  // namespace ferrule
