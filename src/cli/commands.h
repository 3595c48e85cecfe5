#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "settings/table.h"

namespace ferrule {
class Member;
class TrainJob;
struct DiskPlan;
struct MemoryPlan;
struct ModelOptions;
struct TrainProgress;
enum class Stage : uint8_t;
}  // namespace ferrule

namespace ferrule::cli {

struct Invocation {
  std::string command;
  std::string summary;
  std::span<const std::string> arguments;
  bool json = false;
  bool plan_only = false;
  bool stopped = false;               // a signal ended the command, which is no error of its own
  bool failed = false;                // it has printed its result, and that is a failure
  std::span<const std::string> line;  // all of the command, for ranks to run it again
  Member* member = nullptr;           // if this process is a rank

  // Sets the table's settings, and --json, from the arguments. False if only help was wanted, which it has printed.
  bool parse(settings::Table& table);
  // Tells a job whether it is only planned, and gives it the progress bar for downloads.
  void prepare(ModelOptions& model) const;
};

void train_stage(Invocation& call, Stage stage);
void run(Invocation& call);
void infer(Invocation& call);
void eval(Invocation& call);
void tokenizer(Invocation& call);
void dataset(Invocation& call);
void download(Invocation& call);
void convert(Invocation& call);
void fuse(Invocation& call);
void bench(Invocation& call);
void info(Invocation& call);
void serve(Invocation& call);
void worker(Invocation& call);

// What `ferrule plan COMMAND` prints in place of running the command. Training also has a plan for the disk.
void print_plan(const MemoryPlan& plan, bool json, std::optional<int64_t> longest_context = {},
                const DiskPlan* disk = nullptr);
void show_step(const TrainJob& job, const TrainProgress& progress);

}  // namespace ferrule::cli
