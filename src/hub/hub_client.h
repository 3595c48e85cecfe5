#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "hub/http_client.h"

// The Hugging Face hub's protocol, for this layer only.
namespace ferrule {

// What the HF_* variables say.
struct HubSettings {
  std::string endpoint;
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  Seconds metadata_patience{};
  Seconds download_patience{};

  static HubSettings from_environment();
};

struct RepoId {
  std::string name;  // "org/model"
  std::string revision;
  bool is_dataset = false;

  const char* kind() const { return is_dataset ? "datasets" : "models"; }
};

struct RepoListing {
  std::string commit;
  std::vector<std::string> files;
};

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string tag;  // names the content; safe as a file name
  uint64_t size = 0;
};

bool is_commit_hash(std::string_view text);

// Talks about one repository. A call that fails on the network is repeated a few times, with growing pauses.
class HubClient {
 public:
  HubClient(const HubSettings& settings, RepoId repo);

  // If the revision is still `whole_commit`, which the cache has all of, the listing may lack files.
  RepoListing list(bool retry, const std::string& whole_commit = "");
  RemoteFile describe(const std::string& commit, const std::string& name);
  // The first `bytes` of the file, or all of a shorter one.
  std::string fetch_start(const RemoteFile& file, uint64_t bytes);
  // Completes `partial`, going on from what it holds, and checks it against the tag.
  void download(const RemoteFile& file, const std::filesystem::path& partial,
                const std::function<void(uint64_t done)>& progress);

 private:
  HttpResponse get(const std::string& url, bool retry, std::string& text);
  void complete(RepoListing& listing, bool retry);
  // Gets the file from `first_byte` on, or as much of it as its host gives in one answer.
  void get_part(const RemoteFile& file, uint64_t first_byte,
                const std::function<void(const HttpResponse&, std::string_view piece)>& receive);
  std::string repo_url() const;
  std::string file_url(const std::string& commit, const std::string& name) const;
  void check(const HttpResponse& response, const std::string& file) const;
  // `advanced` says whether a failed attempt still got somewhere, which starts the count anew.
  void persist(const std::function<void()>& attempt, const std::function<bool()>& advanced = {}) const;
  void append_rest(const RemoteFile& file, const std::filesystem::path& partial,
                   const std::function<void(uint64_t done)>& progress);

  const HubSettings& settings_;
  RepoId repo_;
  HttpClient http_;
  uint64_t range_bytes_ = 0;  // the most to ask for at once, since a host refused more; 0 for no limit
};

}  // namespace ferrule
