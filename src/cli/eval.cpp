#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "core/error.h"
#include "jobs/eval_job.h"
#include "jobs/tables/common.h"

namespace ferrule::cli {

void eval(Invocation& call) {
  ModelOptions model;
  DataLocation dataset{.on_download = show_download};
  DataOptions data;
  settings::Table table;
  add_model_settings(table, model);
  call.prepare(model);
  add_data_settings(table, dataset, data);
  table.peers({{{"--batch-size"},
                settings::Takes::Value,
                settings::PeerFlag::Answer::Notice,
                "the planner sizes the batches"}});
  if (!call.parse(table)) return;
  settings::require(model.model, "--model");
  require_dataset(dataset);
  table.check();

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
              {"skipped_records", result.skipped},
              {"tokens_per_s", result.tokens_per_s}});
}

}  // namespace ferrule::cli
