#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "plan/runtime.h"
#include "workers/catalog_options.h"
#include "workers/listing.h"

namespace ferrule::pool {

// What can be served, and under which names. A name is only ever looked up: it never becomes part of a path.
// Several threads may use it at once. Apart from the constructor's, its errors are ServeErrors.
class Catalog {
 public:
  // `flags` are the server's for all models.
  Catalog(CatalogOptions options, ModelOptions flags);

  // Never waits for the disk.
  std::shared_ptr<const Listing> listing() const;
  void rescan();
  // Scans again before it gives up on a name. The match points into the listing.
  std::pair<std::shared_ptr<const Listing>, Listing::Match> resolve(const std::string& name);
  std::shared_ptr<const ServedModel> find(const std::string& name);

  Json change_settings(const std::string& id, const Json& changes);
  void add_adapter(const std::string& name, const std::string& folder, const std::string& base);
  void add_download(const std::string& id, const std::filesystem::path& folder);

 private:
  using Clock = std::chrono::steady_clock;

  // What does not come from a scan.
  struct Given {
    std::string id;
    std::filesystem::path folder;
    std::string base;  // of an adapter, in place of the one in its config
    std::string other_name;
  };
  struct Text : ModelText {
    Sampling sampling;
  };
  struct Description {
    std::mutex reading;
    std::filesystem::path folder;
    std::string stamp;
    Text text;
  };

  void scan();
  void publish(Listing listing);
  void give_adapter(const std::string& name, const std::filesystem::path& folder, const std::string& base);
  void check_base(const Found& base, const Found& adapter) const;
  std::shared_ptr<Description> description_of(const std::string& id);
  Text text_of(const Found& base);
  Text text_of(const Found& base, const Found& adapter);

  const CatalogOptions options_;
  const ModelOptions flags_;
  std::mutex changing_;  // held while the disk is read or written
  std::vector<Given> given_;
  std::vector<Found> unserved_;  // adapters that are unfinished, or have no base here

  mutable std::mutex mutex_;
  std::shared_ptr<const Listing> listing_;
  std::map<std::string, std::pair<std::shared_ptr<Description>, Clock::time_point>> descriptions_;
};

}  // namespace ferrule::pool
