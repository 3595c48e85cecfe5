#include "backend/mlx/own_kernel.h"

#include <mlx/backend/cpu/encoder.h>
#include <mlx/primitives.h>

#include <numeric>

#include "core/error.h"

namespace ferrule::mlx {
namespace {

std::function<void()> host_task(Launch launch) {
  std::vector<void*> buffers;
  for (array& values : launch.reads) buffers.push_back(values.data<void>());
  for (array& values : launch.writes) buffers.push_back(values.data<void>());
  return [buffers = std::move(buffers), on_host = launch.on_host, parameters = std::move(launch.parameters),
          grid = launch.grid] { on_host(buffers.data(), parameters.data(), grid); };
}

class OwnPrimitive final : public mx::Primitive {
 public:
  OwnPrimitive(OwnKernel kernel, size_t own_inputs, array order)
      : Primitive(mx::to_stream({})), kernel_(std::move(kernel)), own_inputs_(own_inputs), order_(std::move(order)) {}

  const char* name() const override { return kernel_.name; }

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (Launch& launch : prepare(inputs, outputs.front()))
      mx::cpu::get_command_encoder(stream()).dispatch(host_task(std::move(launch)));
  }

  void eval_gpu([[maybe_unused]] const Arrays& inputs, [[maybe_unused]] Arrays& outputs) override {
#ifdef __APPLE__
    launch_on_metal(stream(), inputs, order_, prepare(inputs, outputs.front()));
#else
    throw Error("the kernel {} needs Metal", kernel_.name);
#endif
  }

 private:
  std::vector<Launch> prepare(const Arrays& inputs, array& result) const {
    for (const array& earlier : std::span(inputs).subspan(own_inputs_)) {
      // Such a value would change under this kernel's writes.
      if (!earlier.data_shared_ptr()->is_owned()) throw Error("a pending value shares its memory with an arena");
    }
    result.set_data(mx::allocator::malloc(result.nbytes()));
    return kernel_.launches(inputs, result);
  }

  OwnKernel kernel_;
  size_t own_inputs_;
  array order_;
};

}  // namespace

array as_primitive(OwnKernel kernel, const Arrays& earlier, const array& order) {
  Arrays inputs = std::exchange(kernel.inputs, {});
  const size_t own_inputs = inputs.size();
  inputs.insert(inputs.end(), earlier.begin(), earlier.end());
  const mx::Shape shape = kernel.result_shape;
  const mx::Dtype type = kernel.result_type;
  return {shape, type, std::make_shared<OwnPrimitive>(std::move(kernel), own_inputs, order), std::move(inputs)};
}

array run_on_host(const OwnKernel& kernel) {
  const size_t count =
      std::reduce(kernel.result_shape.begin(), kernel.result_shape.end(), size_t{1}, std::multiplies());
  array result(mx::allocator::malloc(count * kernel.result_type.size()), kernel.result_shape, kernel.result_type);
  for (Launch& launch : kernel.launches(kernel.inputs, result)) host_task(std::move(launch))();
  return result;
}

}  // namespace ferrule::mlx
