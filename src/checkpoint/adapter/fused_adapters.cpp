#include "checkpoint/adapter/fused_adapters.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace ferrule {
namespace {

constexpr const char* kKey = "ferrule_fused_adapters";
constexpr int64_t kModules = 4;
constexpr int64_t kValuesOfEach = 8;
// Factors in bfloat16 move the update by about 0.4%.
constexpr double kTolerance = 0.02;

// The start of the diagonal of scale * B A, in modules from all over the adapter.
std::vector<double> sample_update(const StoredAdapter& adapter) {
  std::vector<double> values;
  const int64_t count = std::ssize(adapter.modules());
  for (int64_t index = count - 1; index >= 0; index -= (count + kModules - 1) / kModules) {
    const StoredAdapter::Module& module = adapter.modules()[index];
    const int64_t size = std::min({kValuesOfEach, module.inputs, module.outputs});
    std::vector<float> a(static_cast<size_t>(module.inputs));
    std::vector<float> b(static_cast<size_t>(size * module.rank));
    adapter.read_b_rows(module, 0, size, b.data());
    std::vector<double> sums(static_cast<size_t>(size));
    for (int64_t k = 0; k < module.rank; ++k) {
      adapter.read_a_rows(module, k, 1, a.data());
      for (int64_t i = 0; i < size; ++i) sums[i] += module.scale * b[i * module.rank + k] * a[i];
    }
    values.insert(values.end(), sums.begin(), sums.end());
  }
  return values;
}

// An update of zeros matches nothing, since applying it twice does no harm.
bool matches(const Json& listed, const std::vector<double>& values) {
  if (!listed.is_array() || listed.size() != values.size()) return false;
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!listed[i].is_number()) return false;
    difference += std::pow(listed[i].get<double>() - values[i], 2);
    size += std::pow(values[i], 2);
  }
  return difference < kTolerance * kTolerance * size;
}

}  // namespace

void mark_as_fused(const StoredAdapter& adapter, Json& config) {
  if (!config[kKey].is_array()) config[kKey] = Json::array();
  config[kKey].push_back(sample_update(adapter));
}

bool is_fused_into(const StoredAdapter& adapter, const Json& config) {
  const auto listed = config.find(kKey);
  if (listed == config.end()) return false;
  const std::vector<double> values = sample_update(adapter);
  return std::any_of(listed->begin(), listed->end(), [&](const Json& other) { return matches(other, values); });
}

}  // namespace ferrule
