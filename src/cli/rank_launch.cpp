#include "cli/rank_launch.h"

#include "core/os.h"
#include "data/data_location.h"
#include "hub/hub_token.h"
#include "plan/rank_options.h"
#include "plan/split_ranks.h"
#include "ranks/host_check.h"
#include "ranks/launcher.h"
#include "ranks/member.h"

namespace ferrule::cli {
namespace {

// The line goes to every host, unencrypted.
std::vector<std::string> without_api_key(std::span<const std::string> line) {
  std::vector<std::string> kept;
  for (size_t index = 0; index < line.size(); ++index) {
    if (line[index] == "--api-key") {
      ++index;
    } else if (!line[index].starts_with("--api-key=")) {
      kept.push_back(line[index]);
    }
  }
  return kept;
}

bool is_on_hub(const std::string& model) { return is_hub_id(model) || !hub_id_of(model).empty(); }

bool names_hub_input(const settings::Table& table) {
  return std::ranges::any_of(table.rows(), [](const settings::Setting& setting) {
    if (setting.path != settings::Path::Model && setting.path != settings::Path::Data) return false;
    return std::ranges::any_of(setting.paths(), [&](const std::string& path) {
      return setting.path == settings::Path::Model ? is_hub_id(path) : is_hub_dataset({}, path);
    });
  });
}

// Each rank tells by its own files whether it will ask the hub, and only those that will are sent the token.
void share_hub_token(Member& member, const settings::Table& table, RankUse use, const std::string& model) {
  Group& group = member.group();
  if (group.leads()) {
    use_hub_token(member.hub_token());
    group.send_to_all(is_on_hub(model));
    for (int rank = 1; rank < group.size(); ++rank)
      group.send(rank, group.receive<bool>(rank) ? member.hub_token() : std::string());
    return;
  }
  const bool first_is_on_hub = group.receive<bool>(0);
  // A later stage reads only the model: rank 0's if it has no folder, and it completes a snapshot of the hub.
  const bool stage_downloads = std::filesystem::is_directory(model) ? is_on_hub(model) : first_is_on_hub;
  group.send(0, hub_is_allowed() && (use == RankUse::Pipeline ? stage_downloads : names_hub_input(table)));
  use_hub_token(group.receive<std::string>(0));
}

void launch(Assignment assignment) {
  std::string troubles;
  for (const auto& [host, trouble] : check_hosts(assignment.ranks, os::stop_requested))
    troubles += (troubles.empty() ? "" : "; and ") + trouble;
  if (!troubles.empty()) throw InputError("{}", troubles);
  const auto take_stop_request = [] {
    const bool requested = os::stop_requested();
    if (requested) os::clear_stop_request();
    return requested;
  };
  if (const GroupEnd end = Launcher(std::move(assignment)).run({0, 1, 2}, take_stop_request); end.failure)
    end.failure->raise();
}

}  // namespace

Group* RankLaunch::group() const { return call.member != nullptr ? &call.member->group() : nullptr; }

Assignment RankLaunch::assignment() const {
  std::vector<RankSpec> ranks = options.ranks();
  if (ranks.empty()) return {};
  check_rank_use(table, use, model);
  if (!ranks.front().model.empty()) model.model = ranks.front().model;
  return {std::move(ranks), without_api_key(call.line), hub_token_in_environment()};
}

bool RankLaunch::run_elsewhere() const {
  if (Member* member = call.member) {
    if (!member->supervised() && options.sources() > 0)
      throw InputError(
          "the launcher has started the ranks already; leave out --hosts, --hostfile, --ranks and --nodes");
    check_rank_use(table, use, model);
    fit_to_rank(model, member->group(), member->spec(), !member->supervised());
    if (member->supervised()) share_hub_token(*member, table, use, model.model);
    if (use == RankUse::Pipeline) model.pipeline = group();
    if (use == RankUse::Pipeline && !group()->leads()) follow_generation(model);
    return false;
  }
  Assignment ranks = assignment();
  if (!options.nodes.empty()) check_rank_use(table, use, model);
  for (const std::string& node : options.nodes) model.described_nodes.push_back(parse_node(node));
  if (ranks.ranks.empty()) return false;
  launch(std::move(ranks));
  return true;
}

}  // namespace ferrule::cli
