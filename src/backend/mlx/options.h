#pragma once

#include <cstddef>
#include <string>

namespace ferrule::mlx {

struct Options {
  bool metal = false;       // else MLX's CPU back end
  bool own_kernels = true;  // the store and the recurrent step; else MLX's ops compute, and the host stores
  bool fuse = false;        // elementwise formulas become one kernel each. The CPU back end runs g++ for that.
  size_t batch_bytes = 0;   // of the arrays that one batch of work may create; two batches exist at a time
  std::string trace_file;   // if not empty, gets a line of counts at each wait for all work
};

}  // namespace ferrule::mlx
