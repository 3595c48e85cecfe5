#pragma once

#include <deque>
#include <optional>
#include <set>

#include "core/file_changes.h"
#include "jobs/serve_job.h"
#include "workers/grammar_compilers.h"
#include "workers/messages.h"

namespace ferrule::workers {

// All that a worker holds of its model, planned within what the server and the other workers leave.
class WorkerJob {
 public:
  static constexpr int64_t kCpuSequences = 8;
  static constexpr int64_t kGpuSequences = 64;

  // `options` are the server's for all models, where 0 sequences leaves the number to the device.
  // This, load() and add() throw FilesChanged rather than read another version than they were told.
  WorkerJob(ServeOptions options, const Setup& setup);

  ServeJob& job() { return *job_; }
  Scheduler& load();
  // Throws InputError if the scheduler refuses it.
  void add(uint64_t id, Order order);
  // Throws FilesChanged if weights that are read for each step have been overwritten. Once the job is loaded, any
  // thread may call it.
  void check_offloaded_weights() const;
  // With what the server and its other workers hold, so that it compares with the flags.
  MemoryPlan whole_plan() const;
  Planned describe() const;
  // Another thread may use them while the job runs.
  GrammarCompilers& compilers() { return *compilers_; }

 private:
  void plan(ServeOptions options, const Setup& setup, const std::filesystem::path& adapter);
  void require_weights_intact() const;

  FolderVersion files_;
  FolderVersion own_adapter_;  // empty if it is read from its copy
  std::deque<os::WatchedFile> weights_;
  bool reads_weights_in_place_ = false;  // after loading
  bool checks_bases_ = true;
  std::set<std::map<std::string, std::string>> checked_adapters_;  // their stamps
  PoolBytes taken_;
  PoolBytes limits_;  // of those pools, before that is taken from them
  std::optional<GrammarCompilers> compilers_;
  std::optional<ServeJob> job_;
};

Failure describe_failure(const JobFailure& failure);

}  // namespace ferrule::workers
