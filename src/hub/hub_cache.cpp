#include "hub/hub_cache.h"

#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <utility>

#include "checkpoint/model_files.h"
#include "core/files.h"
#include "core/json.h"
#include "core/log.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// A lock's holder may be silent for this many download timeouts: enough for all of its own attempts.
constexpr int kLockPatience = 12;
constexpr const char* kListings = ".listings";  // ours alone

std::string folder_name(RepoId repo) {
  if (const size_t slash = repo.name.find('/'); slash != std::string::npos) repo.name.replace(slash, 1, "--");
  return format_text("{}--{}", repo.kind(), repo.name);
}

// What huggingface_hub knows of a commit. It keeps the tree after snapshot_download. Otherwise there are only the files
// that it fetched, and names such as train-00001-of-00004 tell which of their like are missing.
std::vector<std::string> files_of_others(const fs::path& tree, const fs::path& snapshot) {
  std::set<std::string> names;
  if (fs::is_regular_file(tree)) {
    const Json known = read_json_file(tree);
    if (known.is_object() && known.value("format_version", Json()) == 1 && known.value("files", Json()).is_object()) {
      for (const auto& file : known["files"].items()) names.insert(file.key());
      std::erase_if(names, [](const std::string& name) { return !stays_in_folder(name); });
      return {names.begin(), names.end()};
    }
  }
  std::map<std::array<std::string, 3>, int> shards;  // how many there are, by their name's start, count and extension
  for (const auto& entry : fs::recursive_directory_iterator(snapshot)) {
    if (entry.is_directory()) continue;
    const std::string name = entry.path().lexically_relative(snapshot).generic_string();
    names.insert(name);
    constexpr size_t kDigits = 5;
    const size_t of = name.rfind("-of-");
    const std::string count = of == std::string::npos || of < kDigits ? "" : name.substr(of + 4, kDigits);
    if (count.size() == kDigits && count.find_first_not_of("0123456789") == std::string::npos)
      ++shards[{name.substr(0, of - kDigits), count, name.substr(name.rfind('.') + 1)}];
  }
  // A name that stands for the missing shards keeps their split from passing for whole.
  for (const auto& [kind, found] : shards) {
    if (found < std::stoi(kind[1])) names.insert(format_text("{}99999-of-{}.{}", kind[0], kind[1], kind[2]));
  }
  return {names.begin(), names.end()};
}

void link_to_blob(const fs::path& blob, const fs::path& link) {
  fs::create_directories(link.parent_path());
  fs::remove(link);  // one whose blob was deleted
  std::error_code error;
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  // On a disk without links, such as exFAT, huggingface_hub too keeps the file itself in the snapshot.
  if (error == std::errc::operation_not_permitted || error == std::errc::operation_not_supported) {
    fs::rename(blob, link);
  } else if (error) {
    throw Error("cannot write {}: {}", link.string(), error.message());
  }
}

}  // namespace

HubCache::HubCache(const HubSettings& settings, RepoId repo)
    : settings_(settings), repo_(std::move(repo)), folder_(settings.cache / folder_name(repo_)) {}

std::optional<std::string> HubCache::known_commit() const {
  if (is_commit_hash(repo_.revision)) return repo_.revision;
  const fs::path reference = folder_ / "refs" / repo_.revision;
  if (!fs::is_regular_file(reference)) return std::nullopt;
  std::string commit = read_file(reference);
  commit.erase(commit.find_last_not_of("\r\n") + 1);
  return is_commit_hash(commit) ? std::optional(commit) : std::nullopt;
}

void HubCache::remember_commit(const std::string& commit) const {
  if (known_commit() == commit) return;
  const os::File guard = lock("refs", "the revision");
  const fs::path reference = folder_ / "refs" / repo_.revision;
  fs::create_directories(reference.parent_path());
  write_file(reference, commit);
}

std::optional<RepoListing> HubCache::known_listing() const {
  const auto commit = known_commit();
  if (!commit || !fs::is_directory(snapshot(*commit))) return std::nullopt;
  RepoListing listing{*commit};
  if (!fs::is_regular_file(folder_ / kListings / *commit)) {
    listing.files = files_of_others(folder_ / "trees" / (*commit + ".json"), snapshot(*commit));
    return listing;
  }
  std::istringstream lines(read_file(folder_ / kListings / *commit));
  for (std::string name; std::getline(lines, name);) listing.files.push_back(name);
  return listing;
}

void HubCache::remember_listing(const RepoListing& listing) const {
  std::string lines;
  for (const std::string& name : listing.files) lines += name + '\n';
  const os::File guard = lock("listings", "the list of files");
  fs::create_directories(folder_ / kListings);
  write_file(folder_ / kListings / listing.commit, lines);
}

void HubCache::fetch(HubClient& hub, const std::string& commit, const std::string& name,
                     const DownloadProgress& progress) const {
  const fs::path link = snapshot(commit) / name;
  if (fs::exists(link)) return;
  const RemoteFile file = hub.describe(commit, name);
  const fs::path blob = folder_ / "blobs" / file.tag;
  fs::create_directories(blob.parent_path());

  const os::File guard = lock(file.tag, name);
  if (fs::exists(link)) return;
  if (!fs::exists(blob) || fs::file_size(blob) != file.size) {
    const fs::path partial = blob.string() + ".incomplete";
    hub.download(file, partial, [&](uint64_t done) {
      if (progress && done < file.size) progress(name, done, file.size);
    });
    fs::rename(partial, blob);
    os::sync_folder(blob.parent_path());
    if (progress) progress(name, file.size, file.size);
  }
  link_to_blob(blob, link);
}

os::File HubCache::lock(const std::string& tag, const std::string& subject) const {
  const fs::path path = settings_.cache / ".locks" / folder_.filename() / (tag + ".lock");
  fs::create_directories(path.parent_path());
  const Seconds patience = settings_.download_patience * kLockPatience;
  auto last_change = Clock::now();
  uint64_t last_bytes = 0;
  for (bool told = false;; told = true) {
    // Opened anew each time, since a holder may delete the file as it leaves.
    if (os::File file(path, os::File::Mode::Append); file.try_lock()) return file;
    if (!told) notice("waiting for another process that is downloading {} of {}", subject, repo_.name);
    if (const uint64_t bytes = bytes_on_the_way(tag); bytes != std::exchange(last_bytes, bytes))
      last_change = Clock::now();
    if (Clock::now() - last_change > patience) {
      throw Error("another process holds {} and has downloaded nothing for {:g} s; end it and try again", path.string(),
                  patience.count());
    }
    interruptible_pause(Seconds(0.1));
  }
}

// huggingface_hub's partial files are called TAG.RANDOM.incomplete.
uint64_t HubCache::bytes_on_the_way(const std::string& tag) const {
  uint64_t bytes = 0;
  std::error_code gone;
  for (const auto& entry : fs::directory_iterator(folder_ / "blobs", gone)) {
    if (!entry.path().filename().string().starts_with(tag)) continue;
    if (const uint64_t size = entry.file_size(gone); !gone) bytes += size;
  }
  return bytes;
}

}  // namespace ferrule
