#pragma once

#include <span>
#include <vector>

#include "nn/model.h"
#include "train/optimizer.h"
#include "train/steps.h"

namespace ferrule {

class Group;

// Keeps the copies of a model on several ranks alike. Gradients come weighted by their tokens' share of the whole
// step, so they are only summed. A layer's are summed while the backward pass goes on through those before it.
class Replicas {
 public:
  // Gives up the sums that are under way if its scope ends by an error, before their memory goes.
  class Round {
   public:
    explicit Round(Replicas* replicas) : replicas_(replicas) {}
    Round(const Round&) = delete;
    Round& operator=(const Round&) = delete;
    ~Round();

   private:
    Replicas* replicas_;
  };

  Replicas(Group& group, Context& context, const Model& model, const Optimizer& optimizer);
  static size_t host_bytes(const Group& group, const Device& device, const Model& model);

  Group& group() const { return group_; }
  StepShare share(bool whole_micro_batches) const;

  // Before each block of a rank's last backward pass.
  void sum_next_gradients();
  // Every rank has filled in its own share of these, and gets all.
  void combine(bool gradients, std::vector<float>& scores, std::span<double> figures);
  // The masters and moments.
  void copy_from_first();

 private:
  struct Range {
    int64_t first = 0;
    int64_t count = 0;
  };

  std::span<float> on_host(const Tensor& buffer, Range range);
  void put_back(const Tensor& buffer);

  Group& group_;
  Context& context_;
  const Optimizer& optimizer_;
  std::vector<std::vector<Range>> ready_;  // by the number of blocks after which their gradients are whole
  size_t started_ = 0;
  std::vector<float> staging_;  // beside a GPU that is not linked
  std::vector<float> combined_;
};

}  // namespace ferrule
