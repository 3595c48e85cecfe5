#include "hub/hub_headers.h"

#include <algorithm>

#include "checkpoint/model_files.h"
#include "checkpoint/safetensors_header.h"
#include "checkpoint/shards.h"
#include "core/files.h"
#include "core/log.h"
#include "hub/hub_cache.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

// A header past the format's limit is not fetched, and the parser refuses its length.
std::string fetch_header(HubClient& hub, const RemoteFile& file) {
  uint64_t length = 0;
  hub.fetch_start(file, sizeof(length)).copy(reinterpret_cast<char*>(&length), sizeof(length));
  return hub.fetch_start(file, sizeof(length) + (length <= kMaxHeaderBytes ? length : 0));
}

// The files stay open after their folder is gone.
struct TemporaryFolder {
  fs::path path;

  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

TensorFiles open_remote(const HubSettings& settings, const RepoId& repo, const fs::path& snapshot) {
  HubClient hub(settings, repo);
  const std::vector<std::string> offered = hub.list(/*retry=*/false).files;
  const TemporaryFolder folder{settings.cache / format_text(".ferrule-headers-{}", os::process_id())};
  fs::create_directories(folder.path);
  const std::string first = first_weights_file_among(offered);
  if (first.empty()) refuse_missing_weights(repo.name, offered);
  if (first == kShardIndexFile) {
    HubCache(settings, repo).fetch(hub, repo.revision, kShardIndexFile, {});
    write_file(folder.path / kShardIndexFile, read_file(snapshot / kShardIndexFile));
  }
  for (const std::string& name : first == kShardIndexFile ? weight_files(folder.path) : std::set{first}) {
    const RemoteFile file = hub.describe(repo.revision, name);
    fs::create_directories((folder.path / name).parent_path());
    write_file(folder.path / name, fetch_header(hub, file));
    fs::resize_file(folder.path / name, file.size);  // sparse, so it takes no room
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
