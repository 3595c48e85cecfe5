#include "backend/cuda/packs.cuh"

namespace ferrule::cuda {
namespace {

template <class T, int N>
__global__ void pack_columns_kernel(kernel::PackColumns call) {
  begin_kernel();
  for_each_pack<N>(call.packed, [&](int64_t row, int64_t col) {
    int spread_col = 0;
    int rest = static_cast<int>(col);
#pragma unroll
    for (const kernel::PackColumns::Run& run : call.runs) {
      const int width = static_cast<int>(run.width);
      const int cols = width * static_cast<int>(run.count);
      if (rest >= 0 && rest < cols) spread_col = static_cast<int>(run.first + rest / width * run.step + rest % width);
      rest -= cols;
    }
    auto* packed = reinterpret_cast<Pack<T, N>*>(at<T>(call.packed, row, col));
    auto* spread = reinterpret_cast<Pack<T, N>*>(at<T>(call.spread, row, spread_col));
    *(call.inverse ? spread : packed) = *(call.inverse ? packed : spread);
  });
}

}  // namespace

void enqueue(Context& context, const kernel::PackColumns& call) {
  const bool whole_packs = std::ranges::all_of(call.runs, [](const kernel::PackColumns::Run& run) {
    return run.count == 0 || (run.first % kPack == 0 && run.width % kPack == 0 && run.step % kPack == 0);
  });
  with_packs(call.packed.dtype, whole_packs && packed(call.spread, call.packed), [&]<class T>(T, auto width) {
    launch(context, pack_columns_kernel<T, width()>, pack_grid(call.packed, width), call);
  });
}

}  // namespace ferrule::cuda
