#include "plan/rank_options.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "backend/open_device.h"
#include "ranks/group.h"

namespace ferrule {
namespace {

// The nth rank of a machine takes the nth device of the back end, unless one device was named.
std::string own_device(const std::string& asked, int64_t place) {
  if (place == 0) return asked;
  for (const std::string& backend : accelerator_backends()) {
    if (asked == backend) return device_name(backend, place);
    if (asked != "auto") continue;
    try {
      return open_device(device_name(backend, place), 1)->info().name;
    } catch (const InputError&) {
      continue;
    }
  }
  return asked == "auto" ? "cpu" : asked;
}

}  // namespace

void fit_to_rank(ModelOptions& options, const Group& group, const RankSpec& spec, bool may_be_bound) {
  const std::vector<std::string>& hosts = group.hosts();
  const std::string& host = hosts[group.rank()];
  const int sharers = options.ranks_on_machine = static_cast<int>(std::ranges::count(hosts, host));
  if (!spec.model.empty()) options.model = spec.model;
  if (!spec.max_memory.empty()) options.max_memory = MemoryLimits(spec.max_memory);
  options.device = !spec.device.empty()
                       ? spec.device
                       : own_device(options.device, std::count(hosts.begin(), hosts.begin() + group.rank(), host));
  if (spec.threads > 0) options.threads = spec.threads;
  const int cores = os::usable_cores();
  const bool bound = may_be_bound && std::cmp_less_equal(cores * sharers, std::thread::hardware_concurrency());
  if (options.threads == 0) options.threads = bound ? cores : std::max(1, cores / sharers);
}

}  // namespace ferrule
