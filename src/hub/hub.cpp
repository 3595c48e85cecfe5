#include "hub/hub.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/adapter/stored_adapter.h"
#include "checkpoint/model_files.h"
#include "checkpoint/safetensors_header.h"
#include "core/log.h"
#include "hub/hub_cache.h"
#include "hub/hub_client.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr std::array kAdapterFiles = {kPeftAdapterFile, kMlxAdapterFile, kPmetalAdapterFile};

// A repository needs one of these to be of any use. They are fetched after the other small files, so that a snapshot
// that was broken off does not pass for one that has no chat template.
constexpr std::array<const char*, 3> kEssentialFiles = {"tokenizer.json", "adapter_config.json", "config.json"};

bool is_optional_description(const std::string& name) {
  static const std::set<std::string_view> kNames = {"generation_config.json", "tokenizer_config.json",
                                                    "special_tokens_map.json", "chat_template.jinja",
                                                    "chat_template.json"};
  return kNames.contains(name) || (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja"));
}

// The hub's rules for "name" and "org/name".
bool is_repo_name(const std::string& name) {
  const auto lacks = [&](const char* text) { return ("/" + name + "/").find(text) == std::string::npos; };
  return name.size() <= 200 && url_escaped(name, "/") == name && std::ranges::count(name, '/') <= 1 &&
         std::ranges::all_of(std::array{"~", "//", "--", "..", "/.", "./", "/-", "-/"}, lacks);
}

RepoId parse_repo_id(const std::string& text) {
  const size_t at = text.find('@');
  RepoId repo{text.substr(0, at), at == std::string::npos ? "main" : text.substr(at + 1)};
  if (!is_repo_name(repo.name) || !stays_in_folder(repo.revision)) {
    throw InputError("there is no folder '{}', and it is not a hub id such as Qwen/Qwen3-0.6B either", text);
  }
  return repo;
}

bool has_all(const fs::path& snapshot, ModelFiles wanted) {
  const auto has = [&](const std::string& name) { return fs::exists(snapshot / name); };
  if (std::ranges::none_of(kEssentialFiles, has)) return false;
  if (wanted == ModelFiles::Description) return true;
  const std::string first = first_weights_file(snapshot);
  if (first.empty()) return std::ranges::any_of(kAdapterFiles, has);
  return has(first) && (first != kShardIndexFile || std::ranges::all_of(shards_of(snapshot), has));
}

void check_names(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!stays_in_folder(name)) throw Error("the hub lists the file '{}', which would lie outside the cache", name);
  }
}

// The files to fetch, in order. Shards come later, since only the index knows them.
std::vector<std::string> choose_files(const RepoId& repo, const RepoListing& listing, ModelFiles wanted) {
  const auto offered = [&](const char* name) { return std::ranges::find(listing.files, name) != listing.files.end(); };
  const std::string weights = first_weights_file_among(listing.files);
  const bool has_model = !weights.empty();
  const bool has_adapter = offered(kAdapterConfigFile) && std::ranges::any_of(kAdapterFiles, offered);
  if (std::ranges::none_of(kEssentialFiles, offered)) {
    if (!has_model) refuse_missing_weights(repo.name, listing.files);
    throw InputError("{} has no config.json, so it is not a model in the format of transformers", repo.name);
  }
  std::vector<std::string> names;
  std::ranges::copy_if(listing.files, std::back_inserter(names), is_optional_description);
  std::ranges::copy_if(kEssentialFiles, std::back_inserter(names), offered);
  if (wanted == ModelFiles::All) {
    if (!has_model && offered("adapter_model.bin") && !has_adapter) {
      throw InputError("{} has its weights in adapter_model.bin, and PyTorch's pickle format is not supported",
                       repo.name);
    }
    if (!has_model && !has_adapter) refuse_missing_weights(repo.name, listing.files);
    if (has_model) names.push_back(weights);
    if (has_adapter) std::ranges::copy_if(kAdapterFiles, std::back_inserter(names), offered);
  }
  check_names(names);
  return names;
}

// None where the cached copy must serve.
std::optional<RepoListing> current_listing(HubClient& hub, const HubSettings& settings, const RepoId& repo, bool cached,
                                           const std::string& whole_commit = "") {
  if (settings.offline) {
    if (cached) return std::nullopt;
    throw InputError("'{}' is neither a folder nor complete in the cache {}; unset HF_HUB_OFFLINE to download it",
                     repo.name, settings.cache.string());
  }
  try {
    return hub.list(/*retry=*/!cached, whole_commit);
  } catch (const Interrupted&) {
    throw;
  } catch (const Error& error) {
    if (cached) {
      notice("using the cached copy of {}: {}", repo.name, error.what());
      return std::nullopt;
    }
    if (dynamic_cast<const InputError*>(&error) != nullptr) throw;
    throw Error("'{}' is neither a folder nor complete in the cache, and the hub is out of reach: {}", repo.name,
                error.what());
  }
}

Error unusable_cache(const fs::filesystem_error& failure) {
  return Error("cannot use {} in the hub cache: {}; set HF_HOME to a folder that you can write to",
               failure.path1().string(), failure.code().message());
}

fs::path download(const RepoId& repo, ModelFiles wanted, const DownloadProgress& progress) {
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings, repo);
  const auto known = cache.known_commit();
  HubClient hub(settings, repo);
  const bool cached = known && has_all(cache.snapshot(*known), wanted);
  const auto current = current_listing(hub, settings, repo, cached, cached ? *known : "");
  if (!current) return cache.snapshot(*known);

  const RepoListing& listing = *current;
  fs::path snapshot = cache.snapshot(listing.commit);
  for (const std::string& name : choose_files(repo, listing, wanted)) {
    cache.fetch(hub, listing.commit, name, progress);
    if (name != kShardIndexFile) continue;
    for (const std::string& shard : shards_of(snapshot)) cache.fetch(hub, listing.commit, shard, progress);
  }
  // Last, so that until an update is whole the older snapshot still serves offline.
  cache.remember_commit(listing.commit);
  return snapshot;
}

// Of a folder such as "models--org--name"; empty for any other.
std::string repo_name_of(const fs::path& folder) {
  constexpr std::string_view kPrefix = "models--";
  std::string name = folder.filename().string();
  if (!name.starts_with(kPrefix)) return "";
  name.erase(0, kPrefix.size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  return name;
}

}  // namespace

fs::path resolve_model(const std::string& folder_or_hub_id, ModelFiles wanted, const DownloadProgress& progress) {
  std::error_code error;
  const fs::file_status status = fs::status(folder_or_hub_id, error);
  if (fs::is_directory(status)) return folder_or_hub_id;
  if (error == std::errc::permission_denied) throw InputError("cannot open {}: {}", folder_or_hub_id, error.message());
  if (fs::exists(status)) {
    throw InputError("{} is a file{}; give the folder that holds config.json and the safetensors files",
                     folder_or_hub_id, folder_or_hub_id.ends_with(".gguf") ? ", and GGUF is not supported" : "");
  }
  try {
    return download(parse_repo_id(folder_or_hub_id), wanted, progress);
  } catch (const fs::filesystem_error& failure) {
    throw unusable_cache(failure);
  }
}

std::vector<fs::path> download_dataset(const std::string& hub_id, const ChooseFiles& choose,
                                       const DownloadProgress& progress) try {
  RepoId repo = parse_repo_id(hub_id);
  repo.is_dataset = true;
  const HubSettings settings = HubSettings::from_environment();
  const HubCache cache(settings, repo);
  const auto paths_in = [&](const RepoListing& listing) {
    std::vector<fs::path> paths;
    for (const std::string& name : choose(listing.files)) paths.push_back(cache.snapshot(listing.commit) / name);
    return paths;
  };
  const auto known = cache.known_listing();
  bool cached = false;
  try {
    cached = known && std::ranges::all_of(paths_in(*known), [](const fs::path& path) { return fs::exists(path); });
  } catch (const InputError&) {
    if (settings.offline) throw;  // otherwise the hub may have that split by now
  }
  HubClient hub(settings, repo);
  const auto listing = current_listing(hub, settings, repo, cached);
  if (!listing) return paths_in(*known);
  const std::vector<std::string> names = choose(listing->files);
  check_names(names);
  for (const std::string& name : names) cache.fetch(hub, listing->commit, name, progress);
  if (!known || known->commit != listing->commit || known->files != listing->files) cache.remember_listing(*listing);
  cache.remember_commit(listing->commit);
  return paths_in(*listing);
} catch (const fs::filesystem_error& failure) {
  throw unusable_cache(failure);
}

bool is_hub_id(const std::string& text) {
  std::error_code ignored;
  return !text.empty() && is_repo_name(text.substr(0, text.find('@'))) && !fs::exists(text, ignored);
}

std::string hub_id_of(const fs::path& folder) {
  const std::string name = repo_name_of(folder.parent_path().parent_path());
  return name.empty() || !is_commit_hash(folder.filename().string()) ? "" : name + '@' + folder.filename().string();
}

bool hub_is_allowed() { return !HubSettings::from_environment().offline; }

void download_file(const fs::path& snapshot, const std::string& name, const DownloadProgress& progress) try {
  const HubSettings settings = HubSettings::from_environment();
  const RepoId repo = parse_repo_id(hub_id_of(snapshot));
  HubClient hub(settings, repo);
  HubCache(settings, repo).fetch(hub, repo.revision, name, progress);
} catch (const fs::filesystem_error& failure) {
  throw unusable_cache(failure);
}

std::map<std::string, fs::path> cached_models() {
  const HubSettings settings = HubSettings::from_environment();
  std::map<std::string, fs::path> models;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(settings.cache, absent)) {
    const std::string name = repo_name_of(entry.path());
    if (name.empty()) continue;
    try {
      const HubCache cache(settings, parse_repo_id(name));
      const auto commit = cache.known_commit();
      if (commit && has_all(cache.snapshot(*commit), ModelFiles::All)) models[name] = cache.snapshot(*commit);
    } catch (const std::runtime_error&) {
      continue;  // what cannot be read is not whole
    }
  }
  return models;
}

}  // namespace ferrule
