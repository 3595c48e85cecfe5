#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/shared_flags.h"
#include "core/error.h"
#include "engine/eval_job.h"

namespace ferrule::cli {

void eval(Invocation& call) {
  ModelOptions model;
  DataLocation dataset;
  DataOptions data;
  add_model_flags(call, model);
  add_data_flags(call.flags, dataset, data);
  call.flags.without_effect("--batch-size", Flags::Takes::Value, "the planner sizes the batches");
  if (!call.parse()) return;
  require(model.model, "--model");
  if (dataset.paths.empty()) throw InputError("--dataset is required");

  EvalJob job(model, dataset.find(DataLocation::Use::Test), data);
  if (call.plan_only) {
    print_plan(job.plan(), call.json);
    return;
  }
  const EvalResult result = job.run();
  if (!call.json) {
    print(format_text("Loss {:.4f} and perplexity {:.3f}, over {} trained tokens\n", result.loss, std::exp(result.loss),
                      result.tokens));
    return;
  }
  print_json({{"loss", result.loss},
              {"perplexity", std::exp(result.loss)},
              {"tokens", result.tokens},
              {"records", result.records},
              {"cut_records", result.cut},
              {"dropped_records", result.dropped},
              {"tokens_per_s", result.tokens_per_s}});
}

}  // namespace ferrule::cli
