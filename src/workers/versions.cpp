#include "workers/versions.h"

#include <utility>

#include "convert/text_files.h"
#include "core/log.h"
#include "hub/hub.h"
#include "jobs/model_defaults.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;
using Part = FolderVersion::Part;

// oMLX's, for a model whose folder does not say.
const Sampling kFallbackSampling = {.temperature = 1, .top_k = 0, .top_p = 0.95};
// A tokenizer takes tens of megabytes, so one that is unused for this long makes way for the next.
constexpr auto kRecentLife = std::chrono::minutes(2);

ServedText read_text(const TextOptions& options) {
  return {ModelText::load(options), default_sampling(read_generation_config(options), kFallbackSampling)};
}

// Reads again if the files changed meanwhile.
std::shared_ptr<Version> with_retries(const std::function<std::shared_ptr<Version>()>& read) {
  constexpr int kAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    try {
      return read();
    } catch (const FilesChanged&) {
      if (attempt == kAttempts) throw;
    }
  }
}

}  // namespace

FolderVersion Version::files() const {
  FolderVersion files = files_;
  const std::scoped_lock lock(mutex_);
  if (copy_) files.copy = copy_->string();
  return files;
}

void Version::keep_copy(PrivateCopies& copies) {
  std::call_once(copied_, [&] {
    // Nothing writes to a snapshot of the hub.
    if (!hub_id_of(files_.folder).empty()) return;
    PrivateCopies::Folder copy = copies.copy(found.is_adapter ? files_ : files_.only(Part::Text));
    const std::scoped_lock lock(mutex_);
    copy_ = std::move(copy);
  });
}

std::shared_ptr<Versions::Recent> Versions::recent(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  const auto now = Clock::now();
  if (!recent_.contains(id)) {
    std::erase_if(recent_, [&](const auto& entry) { return now - entry.second.second > kRecentLife; });
    recent_[id].first = std::make_shared<Recent>();
  }
  recent_[id].second = now;
  return recent_[id].first;
}

std::shared_ptr<Version> Versions::read_model(const Found& listed) const {
  const FolderVersion files = FolderVersion::of_model(listed.folder, flags_.chat_template);
  std::shared_ptr<Version> version;
  files.read([&](const fs::path& folder) {
    Found found = examine(listed.id, folder);
    if (found.fault) throw InputError("{}", *found.fault);
    if (found.is_adapter) throw InputError("{} now holds an adapter", folder.string());
    found.other_names = listed.other_names;
    version = std::make_shared<Version>(std::move(found), files,
                                        read_text({folder, {}, flags_.chat_template, flags_.allow_special_tokens}));
  });
  return version;
}

std::shared_ptr<Version> Versions::of_model(const Found& listed) {
  const std::shared_ptr<Recent> own = recent(listed.id);
  const std::scoped_lock lock(own->reading);
  if (!own->model || own->model->found.folder != listed.folder || !own->model->is_current())
    own->model = with_retries([&] { return read_model(listed); });
  return own->model;
}

std::shared_ptr<Version> Versions::read_adapter(const Found& listed) {
  const FolderVersion files = FolderVersion::of_adapter(listed.folder);
  std::shared_ptr<Version> version;
  files.read([&](const fs::path& folder) {
    Found found = examine(listed.id, folder, true);
    if (!found.is_adapter) throw InputError("{} holds no finished adapter", folder.string());
    if (found.fault) throw InputError("{}", *found.fault);
    found.base = listed.base;
    found.other_names = listed.other_names;
    version = std::make_shared<Version>(std::move(found), files);
    version->keep_copy(copies_);
  });
  return version;
}

std::shared_ptr<Version> Versions::of_adapter(const Found& listed) {
  const std::shared_ptr<Recent> own = recent(listed.id);
  const std::scoped_lock reading(own->reading);
  std::shared_ptr<Version> last;
  if (const std::scoped_lock lock(mutex_); adapters_.contains(listed.id)) last = adapters_.at(listed.id);
  if (last && (last->found.folder != listed.folder || last->found.base != listed.base)) last = nullptr;
  if (last && last->is_current()) return last;
  try {
    std::shared_ptr<Version> next = with_retries([&] { return read_adapter(listed); });
    own->said_unfinished = false;
    const std::scoped_lock lock(mutex_);
    return adapters_[listed.id] = std::move(next);
  } catch (const Error& error) {
    if (!last) throw;
    if (!std::exchange(own->said_unfinished, true))
      notice("The adapter {} goes on with its last finished version: {}", listed.id, error.what());
    return last;
  }
}

ServedText Versions::text_of(const Version& base, const Version& adapter) {
  const FolderVersion adapter_files = adapter.files().only(Part::Text);
  if (!adapter_files.has_any_file()) return base.text;
  const FolderVersion base_files = base.files().only(Part::Text);
  const std::shared_ptr<Recent> own = recent(adapter.found.id);
  const std::scoped_lock lock(own->reading);
  if (own->base_files == base_files && own->adapter_files == adapter_files) return own->text;

  ServedText text;
  base_files.read([&](const fs::path& base_folder) {
    adapter_files.read([&](const fs::path& adapter_folder) {
      TextOptions options{base_folder, adapter_folder, flags_.chat_template, flags_.allow_special_tokens};
      if (uses_models_tokenizer(options)) options.tokenizer = base.text.tokenizer;
      text = read_text(options);
    });
  });
  own->base_files = base_files;
  own->adapter_files = adapter_files;
  return own->text = std::move(text);
}

std::vector<std::shared_ptr<Version>> Versions::adapters() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Version>> all;
  for (const auto& [id, version] : adapters_) all.push_back(version);
  return all;
}

void Versions::forget_adapter(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  adapters_.erase(id);
}

}  // namespace ferrule::workers
