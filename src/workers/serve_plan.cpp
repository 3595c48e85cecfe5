#include "workers/serve_plan.h"

#include "core/os.h"
#include "core/private_memory.h"
#include "workers/catalog.h"
#include "workers/supervisor.h"
#include "workers/worker_job.h"

namespace ferrule::workers {

ServePlan plan_serving(const PoolOptions& options) {
  Setup setup{.model = options.catalog.model, .alone = options.catalog.model_dirs.empty()};
  {
    Catalog catalog(options.catalog, options.serve.model);
    const std::shared_ptr<const Listing> listing = catalog.listing();
    const ModelSpec spec = listing->spec_of(*listing->by_id(catalog.find(listing->given)->id));
    setup.alone = setup.alone && !listing->has_variants(*listing->by_id(listing->given));
    setup.context = spec.context;
    setup.adapter_rank = spec.adapter_rank;
    setup.taken["cpu"] = os::private_memory() + Supervisor::kServerSlack;
  }
  WorkerJob worker(options.serve, setup);
  return {worker.whole_plan(), worker.job().context()};
}

}  // namespace ferrule::workers
