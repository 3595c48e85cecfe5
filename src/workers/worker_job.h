#pragma once

#include <optional>

#include "jobs/serve_job.h"
#include "workers/grammar_compilers.h"
#include "workers/messages.h"

namespace ferrule::pool {

// All that a worker holds of its model, planned within what the server and the other workers leave.
class WorkerJob {
 public:
  static constexpr int64_t kCpuSequences = 8;
  static constexpr int64_t kGpuSequences = 64;

  // `options` are the server's for all models, where 0 sequences leaves the number to the device.
  WorkerJob(ServeOptions options, const Setup& setup);

  ServeJob& job() { return *job_; }
  // With what the server and its other workers hold, so that it compares with the flags.
  MemoryPlan whole_plan() const;
  Planned describe() const;
  // Another thread may use them while the job runs.
  GrammarCompilers& compilers() { return *compilers_; }

 private:
  PoolBytes taken_;
  PoolBytes limits_;  // of those pools, before that is taken from them
  std::optional<GrammarCompilers> compilers_;
  int64_t max_sequences_ = 0;
  std::optional<ServeJob> job_;
};

Failure describe_failure(const JobFailure& failure);

}  // namespace ferrule::pool
