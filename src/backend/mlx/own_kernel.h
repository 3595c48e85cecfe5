#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>

#include "backend/mlx/arrays.h"

// Our own Metal kernels as MLX primitives. Unlike MLX's kernels they write into the arenas. On the CPU back end the
// same source runs as C++.
namespace ferrule::mlx {

using Grid = std::array<uint32_t, 3>;

// One dispatch. The kernel's buffers are `reads`, then `writes`, then the parameters.
struct Launch {
  const char* source;    // of a function template with one type parameter
  std::string function;  // its name
  std::string type;      // the argument, as Metal spells it
  void (*on_host)(void* const* buffers, const void* parameters, Grid grid);
  Arrays reads;
  Arrays writes;
  std::vector<std::byte> parameters;
  Grid grid;
};

template <class Parameters>
std::vector<std::byte> bytes_of(const Parameters& parameters) {
  const auto bytes = std::as_bytes(std::span(&parameters, 1));
  return {bytes.begin(), bytes.end()};
}

struct OwnKernel {
  const char* name;
  Arrays inputs;
  std::vector<Tensor> targets;  // the memory that it changes
  // Called once the inputs have memory and strides. Further inputs may follow its own.
  std::function<std::vector<Launch>(const Arrays& inputs, const array& result)> launches;
  mx::Shape result_shape = {1};
  mx::Dtype result_type = mx::uint8;
};

// The kernel's result. It runs after `earlier` are computed, and after every kernel that was given the same `order`.
array as_primitive(OwnKernel kernel, const Arrays& earlier, const array& order);
// Runs it as C++, now. Its inputs must be complete.
array run_on_host(const OwnKernel& kernel);

// Defined only on macOS.
void launch_on_metal(mx::Stream stream, const Arrays& earlier, array order, std::vector<Launch> launches);

}  // namespace ferrule::mlx
