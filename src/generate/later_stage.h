#pragma once

#include "generate/stage_commands.h"

namespace ferrule {

class Group;

// A stage of a pipeline after the first: it runs the layers that its model keeps, as rank 0 says.
class LaterStage {
 public:
  LaterStage(Group& group, Context& context, const Model& model, DType dtype, const GenerationPlan& plan);

  void dry_run() { runner_.dry_run(); }
  // Until the group throws.
  [[noreturn]] void obey();

 private:
  void run(const stage::Step& step);
  void run(const stage::Copy& copy) { runner_.cache().copy(copy.group, copy.move); }
  void run(const stage::Store& store);
  void run(const stage::Restore& restore);
  void run(const stage::FillAdapter& adapter);
  Tensor passage_for(size_t group, size_t blocks);

  Group& group_;
  Device& device_;
  StepRunner runner_;
  DeviceMemory passage_;  // for blocks on their way to or from rank 0
};

}  // namespace ferrule
