#pragma once

#include <memory>
#include <string>

#include "backend/cpu/cpu_device.h"
#include "backend/kernels/matmul.h"

namespace ferrule::cpu {

// Another library's matrix products, for those that it does better than our tiles.
class ProductLibrary {
 public:
  virtual ~ProductLibrary() = default;

  virtual std::string description() const = 0;
  // Its generated code and its cache of it.
  virtual size_t reserve_bytes() const = 0;
  // If it wants a product, it wants all larger ones too. The next two are only for those.
  virtual bool wants(const kernel::Matmul& call) const = 0;
  virtual size_t scratch_bytes(const kernel::Matmul& call, int threads) const = 0;
  // Does nothing and returns false if it turns out to have no good kernel.
  virtual bool try_run(const kernel::Matmul& call, int threads, std::byte* scratch) = 0;
};

// Null if the build lacks oneDNN, or it would take no product on this processor.
std::unique_ptr<ProductLibrary> open_onednn(OneDnnUse use);

}  // namespace ferrule::cpu
