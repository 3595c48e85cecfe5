#include "ranks/mpiexec.h"

#include <algorithm>

#include "core/error.h"
#include "core/os.h"

namespace ferrule {
namespace {

constexpr const char* kListenAddress = "FERRULE_LISTEN_ADDRESS";  // see backend/mpi/listen_address.cpp

bool is_loopback(std::string_view host) { return host == "localhost" || host.starts_with("127."); }

bool all_loopback(std::span<const RankSpec> ranks) { return std::ranges::all_of(ranks, is_loopback, &RankSpec::host); }

std::vector<std::string> command_for(const std::string& own_host, std::span<const RankSpec> ranks,
                                     const std::string& flag) {
  const auto launcher = os::program_path().parent_path() / "mpiexec.hydra";
  if (!std::filesystem::exists(launcher)) {
    throw InputError("starting ranks needs MPICH's launcher, {}; build with ./run, or start them with your own mpiexec",
                     launcher.string());
  }
  std::vector<std::string> words = {launcher.string()};
  if (all_loopback(ranks)) {
    words.insert(words.end(), {"-launcher", "fork", "-localhost", "127.0.0.1"});
  } else if (!is_loopback(own_host)) {
    words.insert(words.end(), {"-localhost", own_host.substr(own_host.find('@') + 1)});
  }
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

std::map<std::string, std::string> settings_for(const std::string& own_host, std::span<const RankSpec> ranks) {
  // The keeper of a rank says how it ended, and only host memory is sent.
  std::map<std::string, std::string> settings = {{"UCX_HANDLE_ERRORS", "none"}, {"UCX_MEMTYPE_CACHE", "n"}};
  if (all_loopback(ranks)) {
    settings.insert({{"UCX_TLS", "tcp,self"}, {"UCX_NET_DEVICES", "lo"}, {kListenAddress, "127.0.0.1"}});
    return settings;
  }
  // Only an address counts. A name may stand for another one here than on the hosts that connect to it.
  if (!is_loopback(own_host)) settings[kListenAddress] = own_host.substr(own_host.find('@') + 1);
  if (!os::environment("SLURM_JOB_ID"))
    settings["HYDRA_LAUNCHER_EXTRA_ARGS"] = "-o BatchMode=yes -o ServerAliveInterval=5";
  return settings;
}

}  // namespace

Mpiexec::Mpiexec(const std::string& own_host, std::span<const RankSpec> ranks, const std::string& flag,
                 std::span<const int> passed)
    : program_(command_for(own_host, ranks, flag), settings_for(own_host, ranks), passed) {}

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
