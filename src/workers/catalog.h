#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "plan/runtime.h"
#include "workers/catalog_options.h"
#include "workers/listing.h"
#include "workers/versions.h"

namespace ferrule::workers {

// What can be served, and under which names. A name is only ever looked up: it never becomes part of a path.
// Several threads may use it at once. Apart from the constructor's, its errors are ServeErrors.
class Catalog {
 public:
  // `flags` are the server's for all models.
  Catalog(CatalogOptions options, ModelOptions flags);

  // Names the models that are loaded, which stay listed whatever becomes of their folders. It is called without any of
  // the locks that listing() takes.
  void follow_loads(std::function<std::vector<std::shared_ptr<Version>>()> loaded);

  // Never waits for the disk.
  std::shared_ptr<const Listing> listing() const;
  void rescan();
  // Takes up the adapters in use that have been trained again, before their files change once more.
  void refresh_adapters();
  // Scans again before it gives up on a name. The match points into the listing.
  std::pair<std::shared_ptr<const Listing>, Listing::Match> resolve(const std::string& name);
  // Picks the version of the base, where null stands for the one on disk. `adapter` is null unless `listed` is one.
  using ChooseBase = std::function<std::shared_ptr<Version>(const Listing& listing, const Found& listed,
                                                            const std::shared_ptr<Version>& adapter)>;
  std::shared_ptr<ServedModel> find(const std::string& name, const ChooseBase& choose_base = {});

  Json change_settings(const std::string& id, const Json& changes);
  void add_adapter(const std::string& name, const std::string& folder, const std::string& base);
  void add_download(const std::string& id, const std::filesystem::path& folder);

 private:
  // What does not come from a scan.
  struct Given {
    std::string id;
    std::filesystem::path folder;
    std::string base;  // of an adapter, in place of the one in its config
    std::string other_name;
  };

  void scan();
  void list_versions_in_use(Listing& listing);
  bool is_loaded(const std::string& id) const;
  bool may_have_changed(const Found& model) const;
  void publish(Listing listing);
  void give_adapter(const std::string& name, const std::filesystem::path& folder, const std::string& base);
  void check_base(const Found& base, const Found& adapter) const;

  const CatalogOptions options_;
  const ModelOptions flags_;
  Versions versions_;
  std::function<std::vector<std::shared_ptr<Version>>()> loaded_ = [] {
    return std::vector<std::shared_ptr<Version>>();
  };
  std::mutex changing_;  // held while the disk is read or written
  std::vector<Given> given_;
  std::vector<Found> unserved_;  // adapters that are unfinished, or have no base here

  mutable std::mutex mutex_;
  std::shared_ptr<const Listing> listing_;
};

}  // namespace ferrule::workers
