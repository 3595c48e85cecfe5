#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "generate/request.h"
#include "text/model_text.h"
#include "workers/discovery.h"
#include "workers/private_copies.h"

namespace ferrule::workers {

struct ServedText : ModelText {
  Sampling sampling;  // the defaults
};

// What the server has read of a model or an adapter, all from one state of its folder. Workers and requests share it.
class Version {
 public:
  Version(Found examined, FolderVersion stamped, ServedText own_text = {})
      : found(std::move(examined)), text(std::move(own_text)), files_(std::move(stamped)) {}

  const Found found;
  const ServedText text;  // of a model

  // The copy of a model has no weights.
  FolderVersion files() const;
  bool is_current() const { return !files_.changed_file(); }
  // Only the first call does anything.
  void keep_copy(PrivateCopies& copies);

 private:
  const FolderVersion files_;
  std::once_flag copied_;
  mutable std::mutex mutex_;
  PrivateCopies::Folder copy_;
};

// Reads the versions of a server's models and adapters, and keeps the latest of each. Several threads may use it at
// once. Its errors are those of reading the files.
class Versions {
 public:
  // `flags` has the server's chat template and rule for special tokens.
  Versions(TextOptions flags, std::filesystem::path copies_folder)
      : flags_(std::move(flags)), copies_(std::move(copies_folder)) {}

  // As its folder has it now.
  std::shared_ptr<Version> of_model(const Found& listed);
  // The same, or the last finished version while the folder has none.
  std::shared_ptr<Version> of_adapter(const Found& listed);
  // Of the two together.
  ServedText text_of(const Version& base, const Version& adapter);
  // Keeps the files that text_of() will need of it.
  void expect_adapters(Version& base) { base.keep_copy(copies_); }

  // The last finished version of each adapter that has been asked for.
  std::vector<std::shared_ptr<Version>> adapters() const;
  void forget_adapter(const std::string& id);

 private:
  using Clock = std::chrono::steady_clock;

  // Under one id.
  struct Recent {
    std::mutex reading;
    std::shared_ptr<Version> model;
    FolderVersion base_files;  // those that `text` is of
    FolderVersion adapter_files;
    ServedText text;
    bool said_unfinished = false;
  };

  std::shared_ptr<Recent> recent(const std::string& id);
  std::shared_ptr<Version> read_model(const Found& listed) const;
  std::shared_ptr<Version> read_adapter(const Found& listed);

  const TextOptions flags_;
  PrivateCopies copies_;
  mutable std::mutex mutex_;
  std::map<std::string, std::pair<std::shared_ptr<Recent>, Clock::time_point>> recent_;
  std::map<std::string, std::shared_ptr<Version>> adapters_;
};

}  // namespace ferrule::workers
