#include "weights/hub_headers.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/files.h"
#include "core/log.h"
#include "weights/hub_cache.h"
#include "weights/safetensors_header.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

// The format's own limit. A longer header is cut here, and refused by the parser.
constexpr uint64_t kLongestHeader = 100'000'000;

// Thrown to end a download early.
struct HeaderComplete : std::exception {};

std::string fetch_header(const HubSettings& settings, const std::string& url) {
  std::string start;
  const auto receive = [&](const HttpResponse&, std::string_view piece) {
    start += piece;
    uint64_t length = 0;
    if (start.size() < sizeof(length)) return;
    std::memcpy(&length, start.data(), sizeof(length));
    if (length <= kLongestHeader && start.size() < sizeof(length) + length) return;
    start.resize(sizeof(length) + (length <= kLongestHeader ? length : 0));
    throw HeaderComplete();
  };
  try {
    const HttpResponse response =
        HttpClient(settings.endpoint, settings.token).send({url, settings.download_patience, 0, receive});
    throw NetworkError("{} ended inside its header, with status {}", url, response.status);
  } catch (const HeaderComplete&) {
    return start;
  }
}

// The files stay open after their folder is gone.
struct TemporaryFolder {
  fs::path path;

  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

std::set<std::string> weight_files(const fs::path& snapshot) {
  if (!fs::exists(snapshot / kShardIndexFile)) return {kWeightsFile};
  std::set<std::string> names;
  for (const auto& [tensor, shard] : read_shard_index(snapshot / kShardIndexFile)) names.insert(shard);
  return names;
}

TensorFiles open_remote(const HubSettings& settings, const RepoId& repo, const fs::path& snapshot) {
  HubClient hub(settings, repo);
  const std::vector<std::string> offered = hub.list(/*retry=*/false).files;
  const TemporaryFolder folder{settings.cache / format_text(".ferrule-headers-{}", os::process_id())};
  fs::create_directories(folder.path);
  if (std::ranges::count(offered, kWeightsFile) == 0) {
    if (std::ranges::count(offered, kShardIndexFile) == 0) refuse_missing_weights(repo.name, offered);
    HubCache(settings, repo).fetch(hub, repo.revision, kShardIndexFile, {});
    write_file(folder.path / kShardIndexFile, read_file(snapshot / kShardIndexFile));
  }
  for (const std::string& name : weight_files(folder.path)) {
    const uint64_t size = hub.describe(repo.revision, name).size;
    const auto url =
        format_text("{}/{}/resolve/{}/{}", settings.endpoint, repo.name, repo.revision, url_escaped(name, "/"));
    fs::create_directories((folder.path / name).parent_path());
    write_file(folder.path / name, fetch_header(settings, url));
    fs::resize_file(folder.path / name, size);  // sparse, so it takes no room
  }
  return TensorFiles::open_model(folder.path);
}

}  // namespace

std::optional<TensorFiles> open_hub_headers(const std::string& hub_id, const fs::path& snapshot) {
  if (std::ranges::all_of(weight_files(snapshot), [&](const auto& name) { return fs::exists(snapshot / name); })) {
    return TensorFiles::open_model(snapshot);
  }
  try {
    const HubSettings settings = HubSettings::from_environment();
    if (settings.offline) throw NetworkError("HF_HUB_OFFLINE is set");
    return open_remote(settings, {hub_id.substr(0, hub_id.find('@')), snapshot.filename()}, snapshot);
  } catch (const NetworkError& error) {
    notice("Planning from config.json alone, since the weights' headers cannot be fetched: {}", error.what());
    return std::nullopt;
  }
}

}  // namespace ferrule
