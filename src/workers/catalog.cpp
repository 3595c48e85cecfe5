#include "workers/catalog.h"

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "checkpoint/output_files.h"
#include "checkpoint/shards.h"
#include "core/os.h"
#include "core/stopwatch.h"
#include "hub/hub.h"
#include "placement/base_check.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;
using Kind = ServeError::Kind;

// Servers on one base path take turns to change its settings.
os::File lock_settings(const fs::path& file) {
  constexpr double kPatienceSeconds = 10;
  fs::create_directories(file.parent_path());
  os::File lock(fs::path(file).replace_extension(".lock"), os::File::Mode::Append);
  for (const Stopwatch watch; !lock.try_lock(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (watch.seconds() > kPatienceSeconds)
      throw Error("another server has been changing {} for {:g} s", file.string(), kPatienceSeconds);
  }
  return lock;
}

// InputError is the caller's fault, and anything else is not.
template <class Call>
auto with_serve_errors(Call call) {
  try {
    return call();
  } catch (const ServeError&) {
    throw;
  } catch (const InputError& error) {
    throw ServeError(Kind::BadRequest, error.what());
  } catch (const std::runtime_error& error) {
    throw ServeError(Kind::Failed, error.what());
  }
}

bool lies_within(const fs::path& folder, const fs::path& root) {
  std::error_code error;
  const fs::path relative = fs::relative(folder, root, error);
  return !error && !relative.empty() && *relative.begin() != "..";
}

ServeError unknown_model(const Listing& listing, const std::string& name) {
  constexpr size_t kShown = 20;
  std::string ids;
  for (size_t index = 0; index < std::min(kShown, listing.models.size()); ++index) {
    ids += (index == 0 ? "" : ", ") + listing.models[index].id;
  }
  return {Kind::UnknownModel,
          format_text("{}; the server has {}{}",
                      name.empty() ? "no model was named, and none is the default"
                                   : format_text("there is no model '{}'", name.substr(0, 200)),
                      ids.empty() ? "none" : ids, listing.models.size() > kShown ? " and more" : "")};
}

}  // namespace

Catalog::Catalog(CatalogOptions options, ModelOptions flags)
    : options_(std::move(options)),
      flags_(std::move(flags)),
      versions_({.chat_template = flags_.chat_template, .allow_special_tokens = flags_.allow_special_tokens},
                options_.copies_folder) {
  Listing first{.settings = read_settings(options_.settings_file),
                .default_adapter = options_.default_adapter,
                .max_context = options_.max_context,
                .names_quantization = !flags_.precision.quantize.empty()};
  if (!options_.model.empty()) {
    first.given = is_hub_id(options_.model) ? options_.model : folder_name(options_.model);
    given_.push_back({.id = first.given, .folder = options_.model_folder, .other_name = options_.model});
    const Found model = examine(first.given, options_.model_folder);
    if (model.is_adapter) {
      throw InputError("{} is an adapter; give it as --lora NAME=DIR, and its base as --model", options_.model);
    }
    if (model.fault) throw InputError("{}", *model.fault);
  }
  publish(first);
  scan();
  for (const auto& [name, folder] : options_.adapters) {
    if (std::ranges::count(given_, name, &Given::id) > 0) {
      throw InputError("--lora: the name '{}' is taken", name);
    }
    give_adapter(name, folder, options_.model_dirs.empty() ? first.given : "");
  }
}

void Catalog::follow_loads(std::function<std::vector<std::shared_ptr<Version>>()> loaded) {
  const std::scoped_lock lock(changing_);
  loaded_ = std::move(loaded);
}

bool Catalog::is_loaded(const std::string& id) const {
  return std::ranges::any_of(loaded_(), [&](const auto& version) { return version->found.id == id; });
}

std::shared_ptr<const Listing> Catalog::listing() const {
  const std::scoped_lock lock(mutex_);
  return listing_;
}

void Catalog::publish(Listing listing) {
  auto shared = std::make_shared<const Listing>(std::move(listing));
  const std::scoped_lock lock(mutex_);
  listing_ = std::move(shared);
}

void Catalog::rescan() {
  const std::scoped_lock lock(changing_);
  with_serve_errors([&] { scan(); });
}

void Catalog::refresh_adapters() {
  for (const std::shared_ptr<Version>& adapter : versions_.adapters()) versions_.of_adapter(adapter->found);
}

void Catalog::list_versions_in_use(Listing& listing) {
  const auto list = [&](Found found) {
    found.only_in_memory = true;
    const auto place = std::ranges::find(listing.models, found.id, &Found::id);
    if (place == listing.models.end()) return listing.models.push_back(std::move(found));
    if (place->fault) *place = std::move(found);
  };
  for (const std::shared_ptr<Version>& model : loaded_()) list(model->found);
  for (const std::shared_ptr<Version>& adapter : versions_.adapters()) {
    const Found& last = adapter->found;
    const Found* now = listing.by_id(last.id);
    const bool is_replaced = now != nullptr && (now->folder != last.folder || (!now->fault && !now->is_adapter));
    if (is_replaced || (!is_folder(last.folder) && !is_loaded(last.base))) {
      versions_.forget_adapter(last.id);
    } else {
      list(last);
    }
  }
}

void Catalog::scan() {
  const std::shared_ptr<const Listing> before = listing();
  Listing next = *before;
  next.models.clear();
  const auto add = [&](Found found) {
    if (next.by_id(found.id) == nullptr) next.models.push_back(std::move(found));
  };
  for (const Given& given : given_) {
    Found& found = next.models.emplace_back(examine(given.id, given.folder, !given.base.empty()));
    if (!given.base.empty()) found.base = given.base;
    if (!given.other_name.empty() && given.other_name != given.id) found.other_names = {given.other_name};
  }
  for (const fs::path& root : options_.model_dirs) {
    for (Found& found : scan_folder(root)) {
      // What has an id keeps it, whatever namesake turns up.
      const Found* holder = next.by_id(found.id) != nullptr ? next.by_id(found.id) : before->by_id(found.id);
      std::error_code ignored;
      if (holder != nullptr && fs::exists(holder->folder, ignored) &&
          !fs::equivalent(holder->folder, found.folder, ignored)) {
        found.id = folder_name(found.folder.parent_path()) + '/' + found.id;
      }
      add(std::move(found));
    }
  }
  if (options_.hub_cache) std::ranges::for_each(scan_hub_cache(), add);
  list_versions_in_use(next);

  unserved_.clear();
  for (Found& found : next.models) {
    if (!found.is_adapter) continue;
    const Found* base = next.by_id(found.base);
    if (base == nullptr || base->is_adapter) base = find_base(next.models, found.base);
    if (base != nullptr) found.base = base->id;
    if (base == nullptr && !found.fault) found.fault = format_text("its base '{}' is not served here", found.base);
    if (found.fault) unserved_.push_back(found);
  }
  std::erase_if(next.models, [](const Found& found) { return found.is_adapter && found.fault; });
  publish(std::move(next));
}

bool Catalog::may_have_changed(const Found& model) const {
  if (!model.is_adapter) return model.fault || (model.only_in_memory && !is_loaded(model.id));
  const Found now = examine(model.id, model.folder, true);
  if (!model.only_in_memory) return now.fault || now.identity != model.identity;
  return !now.fault || (!is_folder(model.folder) && !is_loaded(model.base));
}

std::pair<std::shared_ptr<const Listing>, Listing::Match> Catalog::resolve(const std::string& name) {
  std::shared_ptr<const Listing> known = listing();
  Listing::Match match = known->look_up(name);
  if (match.model != nullptr && !may_have_changed(*match.model)) return {known, match};

  const std::scoped_lock lock(changing_);
  with_serve_errors([&] { scan(); });
  known = listing();
  match = known->look_up(name);
  if (match.model != nullptr) return {known, match};
  if (const auto adapter = std::ranges::find(unserved_, name, &Found::id); adapter != unserved_.end()) {
    throw ServeError(Kind::UnknownModel, format_text("the adapter {} cannot be served: {}", name, *adapter->fault));
  }
  throw unknown_model(*known, name);
}

std::shared_ptr<ServedModel> Catalog::find(const std::string& name, const ChooseBase& choose_base) {
  const auto [known, match] = resolve(name);
  const Found& found = *match.model;
  const Found& listed_base = known->base_of(found);
  try {
    const std::shared_ptr<Version> adapter = found.is_adapter ? versions_.of_adapter(found) : nullptr;
    std::shared_ptr<Version> base = choose_base ? choose_base(*known, found, adapter) : nullptr;
    if (!base && listed_base.fault) throw InputError("{}", *listed_base.fault);
    if (!base) base = versions_.of_model(listed_base);
    if (known->has_adapters(listed_base)) versions_.expect_adapters(*base);
    const ServedText text = adapter ? versions_.text_of(*base, *adapter) : base->text;
    if (text.has_template()) text.require_chat();

    auto model = std::make_shared<ServedModel>(ServedModel{.tokenizer = text.tokenizer,
                                                           .chat = text.chat,
                                                           .stop_ids = text.stop_ids,
                                                           .sampling = text.sampling,
                                                           .base = base,
                                                           .adapter = adapter});
    model->id = match.profile.empty() ? found.id : found.id + ':' + match.profile;
    model->vocab_size = (adapter ? adapter : base)->found.vocabulary.size_on(base->found.vocab_size);
    model->context = known->spec_of(base->found).context;
    apply_settings(known->settings_of(listed_base.id), *model);
    const Config& settings = known->settings_of(found.id);
    if (found.is_adapter) apply_settings(settings, *model);
    if (!match.profile.empty()) apply_settings(settings.section("profiles").section(match.profile), *model);
    return model;
  } catch (const FilesChanged& error) {
    throw ServeError(Kind::Failed,
                     format_text("{} cannot be loaded, since {}. Once all files are in place, unload {} and try again",
                                 found.id, error.what(), listed_base.id));
  } catch (const std::runtime_error& error) {
    throw ServeError(Kind::Failed, format_text("{} cannot be loaded: {}", listed_base.fault ? listed_base.id : found.id,
                                               error.what()));
  }
}

Json Catalog::change_settings(const std::string& id, const Json& changes) {
  const std::scoped_lock lock(changing_);
  return with_serve_errors([&] {
    Listing next = *listing();
    const Found* model = next.by_id(id);
    if (model == nullptr) throw unknown_model(next, id);
    const Config settings = changed_settings(next.settings_of(id), changes);
    if (changes.empty()) return settings.json();
    for (const auto& [key, value] : settings.json().items()) {
      if (model->is_adapter && is_base_setting(key))
        throw InputError("set {} on {}, the adapter's base", key, model->base);
    }
    if (const Found* holder = next.by_name(settings.text("model_alias", id)); holder != nullptr && holder != model) {
      settings.refuse("model_alias", "but that names " + holder->id);
    }
    // Another server on this base path may have stored settings since this one started.
    const os::File lock = lock_settings(options_.settings_file);
    SettingsByModel stored = read_settings(options_.settings_file);
    for (SettingsByModel* all : {&stored, &next.settings}) {
      const auto before = all->find(id);
      const Config after = before == all->end() ? settings : changed_settings(before->second, changes);
      if (after.flag("is_default", false)) {
        for (auto& [other, theirs] : *all) theirs = changed_settings(theirs, {{"is_default", nullptr}});
      }
      all->insert_or_assign(id, after);
    }
    write_settings(options_.settings_file, stored);
    publish(std::move(next));
    return settings.json();
  });
}

void Catalog::add_adapter(const std::string& name, const std::string& folder, const std::string& base) {
  const std::scoped_lock lock(changing_);
  with_serve_errors([&] {
    const auto allows = [&](const fs::path& root) { return lies_within(folder, root); };
    if (std::ranges::none_of(options_.model_dirs, allows) &&
        (options_.model.empty() || !allows(options_.model_folder)) &&
        std::ranges::none_of(options_.adapters, allows, [](const auto& adapter) { return adapter.second; })) {
      throw InputError("an adapter must lie within a folder that --model, --model-dir or --lora names");
    }
    scan();
    give_adapter(name, folder, base);
  });
}

// The worker checks too. This tells whoever names an adapter at once, if all of the base's weights are on this machine.
void Catalog::check_base(const Found& base, const Found& adapter) const {
  if (flags_.allow_other_base || flags_.random_weights || base.fault || base.only_in_memory) return;
  const auto is_here = [&](const std::string& name) { return fs::exists(base.folder / name); };
  if (!std::ranges::all_of(weight_files(base.folder), is_here)) return;
  const ModelSource source(Config::read(base.folder / "config.json"), TensorFiles::open_model(base.folder), {}, 0,
                           nullptr, /*may_lack_head=*/true);
  ferrule::check_base(source, StoredAdapter::open(adapter.folder));
}

void Catalog::give_adapter(const std::string& name, const fs::path& folder, const std::string& base) {
  check_name(name);
  const std::shared_ptr<const Listing> known = listing();
  if (const Found* holder = known->by_name(name); holder != nullptr && !holder->is_adapter) {
    throw InputError("the name '{}' is taken by a model", name);
  }
  const Found adapter = examine(name, folder, true);
  if (!adapter.is_adapter) throw InputError("{} holds no finished adapter", folder.string());
  if (adapter.fault) throw InputError("{}", *adapter.fault);
  const Found* model = base.empty() ? find_base(known->models, adapter.base) : known->by_name(base);
  if (model == nullptr && base.empty()) model = known->by_id(known->given);
  if (model == nullptr || model->is_adapter) {
    throw InputError("the base of the adapter {}, '{}', is none of the server's models", name,
                     base.empty() ? adapter.base : base);
  }
  check_base(*model, adapter);
  std::erase_if(given_, [&](const Given& given) { return given.id == name; });
  given_.push_back({.id = name, .folder = adapter.folder, .base = model->id});
  scan();
  // From now on it is served, also while it is trained again.
  const std::shared_ptr<const Listing> after = listing();
  if (const Found* listed = after->by_id(name); listed != nullptr && listed->is_adapter) versions_.of_adapter(*listed);
}

void Catalog::add_download(const std::string& id, const fs::path& folder) {
  const std::scoped_lock lock(changing_);
  if (const auto fault = examine(id, folder).fault) throw ServeError(Kind::BadRequest, *fault);
  const auto given = std::ranges::find(given_, id, &Given::id);
  (given == given_.end() ? given_.emplace_back(id) : *given).folder = folder;
  with_serve_errors([&] { scan(); });
}

}  // namespace ferrule::workers
