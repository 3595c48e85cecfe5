#pragma once

#include <string>
#include <vector>

#include "convert/source.h"

namespace ferrule {

// Puts the experts after all other tensors, cluster by cluster, so that those which are used together lie together.
// `clusters` is "training" for the groups of the cluster locality loss, or the path of a cluster_manifest.json.
void order_by_cluster(std::vector<TensorToWrite>& tensors, const ConvertSource& source, const std::string& clusters);

}  // namespace ferrule
