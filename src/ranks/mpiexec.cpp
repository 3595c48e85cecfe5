#include "ranks/mpiexec.h"

#include <array>

#include "core/error.h"
#include "core/os.h"

namespace ferrule {
namespace {

// The launcher gives its environment to every host, unencrypted.
constexpr std::array<std::string_view, 3> kSecrets = {"FERRULE_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"};

std::vector<std::string> command_for(const RankNetwork& network, std::span<const RankSpec> ranks,
                                     const std::string& flag) {
  const auto launcher = os::program_path().parent_path() / "mpiexec.hydra";
  if (!std::filesystem::exists(launcher)) {
    throw InputError("starting ranks needs MPICH's launcher, {}; build with ./run, or start them with your own mpiexec",
                     launcher.string());
  }
  std::vector<std::string> words = {launcher.string()};
  if (network.is_local) words.insert(words.end(), {"-launcher", "fork"});
  if (!network.own_name.empty()) words.insert(words.end(), {"-localhost", network.own_name});
  std::string hosts;
  for (const RankSpec& rank : ranks) hosts += (hosts.empty() ? "" : ",") + rank.host;
  words.insert(words.end(), {"-hosts", hosts});
  for (const RankSpec& rank : ranks) {
    if (&rank != ranks.data()) words.emplace_back(":");
    words.insert(words.end(),
                 {"-n", "1", rank.program.empty() ? os::program_path().string() : rank.program, "rank", flag});
  }
  return words;
}

std::map<std::string, std::string> settings_for(const RankNetwork& network) {
  std::map<std::string, std::string> settings = network.variables;
  // The keeper of a rank says how it ended, and only host memory is sent.
  settings.insert({{"UCX_HANDLE_ERRORS", "none"}, {"UCX_MEMTYPE_CACHE", "n"}});
  if (!network.is_local && !os::environment("SLURM_JOB_ID"))
    settings["HYDRA_LAUNCHER_EXTRA_ARGS"] = "-o BatchMode=yes -o ServerAliveInterval=5";
  return settings;
}

}  // namespace

Mpiexec::Mpiexec(const std::string& own_host, std::span<const RankSpec> ranks, const std::string& flag,
                 std::span<const int> passed)
    : Mpiexec(RankNetwork(own_host, ranks), ranks, flag, passed) {}

Mpiexec::Mpiexec(const RankNetwork& network, std::span<const RankSpec> ranks, const std::string& flag,
                 std::span<const int> passed)
    : program_(command_for(network, ranks, flag), settings_for(network), passed, kSecrets) {}

std::optional<std::string> Mpiexec::next_line(double seconds) {
  if (!ended_ && unread_.find('\n') == std::string::npos) {
    const auto more = program_.read(seconds);
    ended_ = !more;
    unread_ += more.value_or("");
  }
  const size_t end = unread_.find('\n');
  if (end == std::string::npos) return std::nullopt;
  std::string line = unread_.substr(0, end);
  unread_.erase(0, end + 1);
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

}  // namespace ferrule
