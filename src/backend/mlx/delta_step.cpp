#include "backend/mlx/delta_step.h"

#include "backend/mlx/metal_as_cpp.h"
#include "metal_sources.h"

namespace ferrule::mlx {
namespace {

#define device
#define constant const
#include "backend/mlx/delta_step.metal"
#undef device
#undef constant

constexpr size_t kReads = 8;

template <class T>
void choose_type(Launch& launch, const char* name) {
  launch.type = name;
  launch.on_host = run_grid<delta_step<T>, DeltaParameters, kReads + 2>;
}

array sequence_table(const kernel::Recurrence& sequences, LazyMemory& memory) {
  const int32_t* positions = memory.read_on_host(sequences.positions);
  const int32_t* offsets = memory.read_on_host(sequences.offsets);
  const int32_t* sources = memory.read_on_host(sequences.sources);
  const int32_t* targets = memory.read_on_host(sequences.targets);
  std::vector<int32_t> table;
  for (int64_t i = 0; i < sequences.targets.cols; ++i)
    table.insert(table.end(), {offsets[i], offsets[i + 1], positions[offsets[i]] == 0 ? -1 : sources[i], targets[i]});
  return int_array(table);
}

}  // namespace

void run_delta_step(const kernel::GatedDelta& call, LazyMemory& memory) {
  memory.expect(call.out.bytes());
  const array table = sequence_table(call.sequences, memory);
  OwnKernel step{.name = "DeltaStep",
                 .targets = {call.sequences.states},
                 .result_shape = dims(call.out.rows, call.out.cols),
                 .result_type = type_of(call.out.dtype)};
  for (const Tensor& input : {call.q, call.k, call.v, call.b, call.a, call.a_log, call.dt_bias})
    step.inputs.push_back(memory.read(input));
  step.inputs.push_back(table);

  step.launches = [call, states = memory.read_in_place(call.sequences.states)](const Arrays& in, const array& out) {
    Launch launch{.source = kDeltaStepSource,
                  .function = "delta_step",
                  .reads = {in.begin(), in.begin() + kReads},
                  .writes = {states, out},
                  .grid = {static_cast<uint32_t>(call.value_dim()), static_cast<uint32_t>(call.value_heads()),
                           static_cast<uint32_t>(call.sequences.targets.cols)}};
    const auto strides = [&](size_t i) { return Strides{in[i].strides(0), in[i].strides(1)}; };
    launch.parameters =
        bytes_of(DeltaParameters{strides(0), strides(1), strides(2), strides(3), strides(4), strides(5), strides(6),
                                 call.sequences.states.stride, call.key_dim, call.value_dim(), call.value_heads(),
                                 call.value_heads() / call.key_heads(), kernel::kDeltaNormEps});
    if (call.out.dtype == DType::BF16) {
      choose_type<mx::bfloat16_t>(launch, "bfloat");
    } else if (call.out.dtype == DType::F16) {
      choose_type<mx::float16_t>(launch, "half");
    } else {
      choose_type<float>(launch, "float");
    }
    return std::vector{launch};
  };
  memory.write(call.out, memory.run(std::move(step)));
}

}  // namespace ferrule::mlx
