#include "backend/mlx/store.h"

#include "backend/mlx/metal_as_cpp.h"
#include "metal_sources.h"

namespace ferrule::mlx {
namespace {

#define device
#define constant const
#include "backend/mlx/store.metal"
#undef device
#undef constant

struct alignas(16) Uint4 {
  uint words[4];
};

// Where a copy's arrays are among the primitive's inputs.
struct Places {
  array target;
  size_t source;
  std::optional<size_t> target_rows;
  std::optional<size_t> source_rows;
};

template <class T>
void choose_type(Launch& launch, const char* name) {
  launch.type = name;
  launch.on_host = run_grid<store_rows<T>, StoreParameters, 4>;
}

bool rows_are_aligned(const array& values, int64_t bytes) {
  const auto element = static_cast<int64_t>(values.itemsize());
  return values.strides(1) == 1 && reinterpret_cast<uintptr_t>(values.data<void>()) % bytes == 0 &&
         values.strides(0) * element % bytes == 0 && values.shape(1) * element % bytes == 0;
}

Launch launch_of(const Places& places, const Arrays& inputs, const array& unread) {
  const array& source = inputs[places.source];
  const array& target = places.target;
  const array& source_rows = places.source_rows ? inputs[*places.source_rows] : unread;
  const array& target_rows = places.target_rows ? inputs[*places.target_rows] : unread;
  Launch launch{.source = kStoreSource,
                .function = "store_rows",
                .reads = {source, source_rows, target_rows},
                .writes = {target}};

  int64_t together = 1;
  if (rows_are_aligned(source, sizeof(Uint4)) && rows_are_aligned(target, sizeof(Uint4))) {
    together = static_cast<int64_t>(sizeof(Uint4) / source.itemsize());
    choose_type<Uint4>(launch, "uint4");
  } else if (source.itemsize() == 4) {
    choose_type<uint32_t>(launch, "uint");
  } else if (source.itemsize() == 2) {
    choose_type<uint16_t>(launch, "ushort");
  } else {
    choose_type<uint8_t>(launch, "uchar");
  }
  launch.parameters = bytes_of(StoreParameters{
      source.strides(0) / together, source.strides(1), target.strides(0) / together, places.source_rows ? 1 : 0,
      places.target_rows ? 1 : 0, source_rows.strides(0), target_rows.strides(0)});
  const int rows = places.source_rows ? source_rows.shape(0) : source.shape(0);
  launch.grid = {static_cast<uint32_t>(source.shape(1) / together), static_cast<uint32_t>(rows), 1};
  return launch;
}

}  // namespace

OwnKernel store_kernel(const std::vector<RowCopy>& copies, const Buffers& buffers) {
  // Metal wants every buffer of a kernel bound, so the first input stands in for absent lists.
  OwnKernel kernel{.name = "Store", .inputs = {int_array({0})}};
  const auto add = [&](const std::optional<array>& input) -> std::optional<size_t> {
    if (!input) return std::nullopt;
    kernel.inputs.push_back(*input);
    return kernel.inputs.size() - 1;
  };
  std::vector<Places> all;
  for (const RowCopy& copy : copies) {
    all.push_back({buffers.view(copy.target), *add(copy.source), add(copy.target_rows), add(copy.source_rows)});
    kernel.targets.push_back(copy.target);
  }
  kernel.launches = [all = std::move(all)](const Arrays& inputs, const array& /*result*/) {
    std::vector<Launch> launches;
    for (const Places& places : all) launches.push_back(launch_of(places, inputs, inputs.front()));
    return launches;
  };
  return kernel;
}

}  // namespace ferrule::mlx
