#include "jobs/tables/ranks.h"

#include <array>

#include "core/error.h"
#include "core/files.h"
#include "core/os_files.h"

namespace ferrule {

using settings::Path;
using settings::Table;

int RankOptions::sources() const {
  return static_cast<int>(
      std::ranges::count(std::array{!hosts.empty(), !hostfile.empty(), count.has_value(), !nodes.empty()}, true));
}

std::vector<RankSpec> RankOptions::ranks() const {
  if (sources() > 1) throw InputError("give only one of --hosts, --hostfile, --ranks and --nodes");
  if (std::ssize(nodes) > kMaxRanks) throw InputError("--nodes takes at most {} machines", kMaxRanks);
  std::vector<RankSpec> specs(count.value_or(1), {"localhost"});
  if (!hosts.empty()) specs = parse_hosts(hosts);
  if (!hostfile.empty()) specs = parse_hostfile(read_regular_file(hostfile, size_t{1} << 20), hostfile);
  specs = in_launch_order(std::move(specs));
  if (specs == std::vector<RankSpec>{{specs.front().host}}) return {};
  for (const RankSpec& rank : specs) {
    if (!rank.max_memory.empty()) MemoryLimits{rank.max_memory};  // NOLINT(bugprone-unused-raii): for its refusal
  }
  return specs;
}

void add_rank_settings(Table& table, RankOptions& options, RankUse use, bool plan_only) {
  const auto help = [use](const char* text) { return use == RankUse::None ? "" : text; };
  // An empty value, as from a shell variable that is not set, must not quietly mean one process.
  const auto set_hosts = [&options](const std::string& value) {
    const std::vector<std::string> hosts = settings::parse_list(value);
    if (hosts.empty()) throw InputError("it names no host");
    options.hosts.insert(options.hosts.end(), hosts.begin(), hosts.end());
  };
  const auto set_hostfile = [&options](const std::string& value) {
    if (value.empty()) throw InputError("it names no file");
    options.hostfile = value;
  };
  table.group("Several machines (MPI, on a trusted network)", settings::Changes::Nothing);
  table.add("--hosts", "HOST[:N]", help("A rank on each, or N; one of them is this machine"), settings::Takes::List,
            set_hosts);
  table.option("--hostfile", "FILE", help("A host on each line, perhaps with max-memory=, device=, threads= or model="),
               set_hostfile);
  table.integer("--ranks", options.count, {1, kMaxRanks}, help("So many on this machine"));
  if (plan_only && use == RankUse::Pipeline)
    table.list("--nodes", "SIZE", options.nodes,
               "Plan for machines with this much memory, such as 80GB,128GiB:mac,128GB:shared");
}

void check_rank_use(const Table& table, RankUse use, ModelOptions& model) {
  if (use == RankUse::None) throw InputError("this command runs in one process; leave out the ranks");
  if (use == RankUse::Pipeline) {
    if (model.all_gpus || (model.offload && table.given("--offload"))) {
      throw InputError(
          "a model that is split over ranks is not offloaded; leave out --offload and --device-map, and give each GPU "
          "a "
          "rank");
    }
    model.offload = false;
  }
  for (const settings::Setting& setting : table.rows()) {
    for (const std::string& path : setting.paths()) {
      if (setting.path == Path::Place || !os::is_stream(path)) continue;
      throw InputError("{} {} is a pipe or a stream, and each rank has to read it; save it to a file first",
                       setting.flag(), path);
    }
  }
}

void require_one_process(const RankOptions& options) {
  if (!options.ranks().empty())
    throw InputError("a recipe's stages and the library run in one process; run the command itself to give it ranks");
}

}  // namespace ferrule
