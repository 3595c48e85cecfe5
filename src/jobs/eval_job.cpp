#include "jobs/eval_job.h"

#include <cmath>

#include "core/error.h"
#include "core/stopwatch.h"
#include "jobs/records.h"

namespace ferrule {

EvalJob::EvalJob(const ModelOptions& model, const DataSource& dataset, const DataOptions& data) : runtime_(model) {
  runtime_.open_adapter();
  data_ = RecordReader(runtime_, data).read(dataset);
  planned_ = plan_evaluation(runtime_, data_);
}

EvalResult EvalJob::run() {
  plan().require_fit();
  Passes passes(runtime_.reserve(), runtime_.model(), runtime_.dtype(), planned_.passes, {});
  runtime_.load();

  const Sequences sequences = all_sequences(data_);
  const int64_t trained = trained_count(sequences);
  const Stopwatch watch;
  const double mean = -passes.run(sequences, {}).sum(0, sequences.size()) / static_cast<double>(trained);
  if (!std::isfinite(mean)) {
    throw Error(
        "the loss is not finite. The weights hold NaN or infinity, or they overflow {}: try --dtype bfloat16 "
        "or float32",
        name_of(runtime_.dtype()));
  }
  return {.loss = mean,
          .tokens = trained,
          .records = data_.records.size(),
          .cut = data_.cut,
          .dropped = data_.dropped,
          .skipped = data_.skipped,
          .tokens_per_s = static_cast<double>(token_count(sequences)) / watch.seconds()};
}

}  // namespace ferrule
