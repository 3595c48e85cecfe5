#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/adapter/stored_adapter.h"
#include "core/file_changes.h"
#include "nn/model.h"

namespace ferrule {

// Room on the device for the adapters that requests name. One that no running request uses stays until its slot is
// needed.
class AdapterSlots {
 public:
  // Its files stay open, so it is not changed by a newer one taking their place.
  struct Adapter {
    StoredAdapter stored;
    std::string identity;
    std::unique_ptr<const os::WatchedFile> weights;  // which can still be overwritten in place
  };
  using Handle = std::shared_ptr<const Adapter>;
  using Shapes = std::map<std::string, LoraShape>;  // by module
  enum class Factor : uint8_t { A, B };
  using Values = std::function<std::vector<float>(const std::string& module, Factor factor)>;

  AdapterSlots(Context& context, const Model& model, DType dtype, int64_t slots, int64_t rank);

  int64_t count() const { return std::ssize(slots_); }
  // Throws InputError unless the folder holds an adapter that fits the model and a slot.
  Handle open(const std::string& folder);

  // The slot that now holds the adapter, until release(); none if all are held. Throws InputError for bad values, and
  // if its file has been overwritten.
  std::optional<int64_t> hold(const Handle& adapter);
  void release(int64_t slot) { --slots_[slot].holders; }
  // For each Linear. A slot that was never filled has the largest adapter that fits, for planning.
  std::span<const kernel::LoraWeights> weights(int64_t slot) const { return slots_[slot].weights; }

  // Asks for A and then B of each module that the model keeps, in the model's order.
  void fill(int64_t slot, const Shapes& shapes, const Values& values);
  // Called for each adapter that open() has not seen. It refuses one by throwing InputError.
  std::function<void(const StoredAdapter& adapter)> on_open;
  // Called whenever hold() fills a slot, for the other stages of a pipeline.
  std::function<void(int64_t slot, const Shapes& shapes, const Values& values)> on_fill;

 private:
  struct Slot {
    std::span<std::byte> memory;
    std::vector<kernel::LoraWeights> weights;
    Handle adapter;
    int64_t holders = 0;
    uint64_t last_use = 0;
  };

  std::vector<kernel::LoraWeights> lay_out(Arena& arena, const LoraChoice& choose) const;
  void fill_from(int64_t slot, const Handle& adapter);

  Context& context_;
  const Model& model_;
  DType dtype_;
  int64_t rank_;
  std::vector<Slot> slots_;
  std::vector<std::weak_ptr<const Adapter>> opened_;
  std::set<std::string> accepted_;  // the identities that on_open has passed
  uint64_t uses_ = 0;
};

}  // namespace ferrule
