// Compiled only for macOS.
#include <mlx/backend/metal/device.h>

#include <algorithm>

#include "backend/mlx/own_kernel.h"
#include "core/error.h"

namespace ferrule::mlx {
namespace {

// MLX compiles a library once for each name, and throws with the compiler's message.
MTL::ComputePipelineState* pipeline_of(mx::metal::Device& device, const Launch& launch) {
  const std::string name = format_text("ferrule_{}_{}", launch.function, launch.type);
  MTL::Library* library = device.get_library(name, [&] {
    return format_text(
        "#include <metal_stdlib>\n{0}\ntemplate [[host_name(\"{1}\")]] [[kernel]] decltype({2}<{3}>) {2}<{3}>;\n",
        launch.source, name, launch.function, launch.type);
  });
  return device.get_kernel(name, library);
}

}  // namespace

void launch_on_metal(mx::Stream stream, const Arrays& earlier, array order, std::vector<Launch> launches) {
  mx::metal::CommandEncoder& encoder = mx::metal::get_command_encoder(stream);
  // Between encoders MLX waits only for the writers of the buffers that are bound, and not for their readers. Binding
  // the earlier results makes this wait for the kernels that read the arenas to compute them.
  for (const array& values : earlier) encoder.set_input_array(values, 0);
  encoder.set_output_array(order, 0);

  for (Launch& launch : launches) {
    MTL::ComputePipelineState* pipeline = pipeline_of(mx::metal::device(stream.device), launch);
    encoder.set_compute_pipeline_state(pipeline);
    int index = 0;
    for (const array& values : launch.reads) encoder.set_input_array(values, index++);
    for (array& values : launch.writes) encoder.set_output_array(values, index++);
    encoder.set_bytes(launch.parameters.data(), static_cast<int>(launch.parameters.size()), index);

    // Any GPU takes threadgroups of this size, whatever the kernel's registers.
    constexpr uint32_t kGroupThreads = 128;
    const auto [width, height, depth] = launch.grid;
    const uint32_t group_width = std::min(width, kGroupThreads);
    encoder.dispatch_threads(MTL::Size(width, height, depth),
                             MTL::Size(group_width, std::min(height, kGroupThreads / group_width), 1));
  }
}

}  // namespace ferrule::mlx
