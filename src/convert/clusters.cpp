#include "convert/clusters.h"

#include <algorithm>

#include "checkpoint/expert_names.h"
#include "core/error.h"

namespace ferrule {

void order_by_cluster(std::vector<TensorToWrite>& tensors, const ConvertSource& source, const std::string& clusters) {
  const Routing& routing = source.routing();
  if (routing.experts == 0) throw InputError("--expert-clusters needs a model with experts");
  const auto is_fused = [](const Parameter& parameter) { return !parameter.expert_layout.published_fused.empty(); };
  if (std::ranges::any_of(source.model_source().model().parameters(), is_fused))
    throw InputError("--expert-clusters cannot order this family's experts, since a layer's are stored in one tensor");
  const Config manifest =
      clusters == "training" ? source.config() : Config::read(clusters).section("expert_to_cluster");
  std::vector<int64_t> cluster;
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    cluster.push_back(clusters == "training"
                          ? cluster_of(expert, routing.experts, read_cluster_count(manifest, routing))
                          : manifest.count(std::to_string(expert)));
  }
  std::ranges::stable_sort(tensors, {}, [&](const TensorToWrite& tensor) {
    const auto module = ExpertModule::parse(std::string_view(tensor.name).substr(0, tensor.name.rfind('.')));
    return module && module->expert ? std::pair(cluster.at(*module->expert), *module->expert)
                                    : std::pair<int64_t, int64_t>(-1, 0);
  });
}

}  // namespace ferrule
