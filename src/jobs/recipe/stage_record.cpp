#include "jobs/recipe/stage_record.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/output_files.h"
#include "core/os.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

Config stored_in(const fs::path& folder) {
  const fs::path file = folder / RunFolder::kStageFile;
  try {
    return Config::read(file);
  } catch (const InputError&) {
    return {Json::object(), file.string()};  // the stage is then checked against its checkpoint
  }
}

// A file that has not been written to since keeps its digest, so that a corpus is not read at every start.
Json described(const std::vector<fs::path>& files, const Json& before) {
  std::map<std::string, std::string> known;
  for (const Json& entry : before) known[entry.value("stamp", "")] = entry.value("digest", "");
  Json entries = Json::array();
  for (const fs::path& file : files) {
    if (std::error_code unreadable; !fs::is_regular_file(file, unreadable)) continue;
    const std::string stamp = os::File(file, os::File::Mode::Read).stamp();
    entries.push_back({{"name", file.filename().string()},
                       {"digest", known.contains(stamp) ? known[stamp] : digest_of(file)},
                       {"stamp", stamp}});
  }
  return entries;
}

std::vector<fs::path> files_of(const std::vector<JobInput>& inputs, const fs::path& output) {
  std::vector<fs::path> files;
  for (const JobInput& input : inputs) std::ranges::copy(input.files(output), std::back_inserter(files));
  return files;
}

// A recipe may go on with another machine, or from another folder: its files count by their contents.
std::vector<std::string> shaping(const std::vector<std::string>& arguments, const settings::Table& table) {
  std::vector<std::string> kept;
  for (const std::string& argument : arguments) {
    const std::string flag = argument.substr(0, argument.find('='));
    const settings::Setting* setting = table.find(flag);
    if (flag == "--device" || flag == "--max-memory" || flag == "--threads") continue;
    const settings::Path kind = setting != nullptr ? setting->path : settings::Path::None;
    const bool is_local =
        kind == settings::Path::Place || (kind != settings::Path::None && fs::exists(argument.substr(flag.size() + 1)));
    kept.push_back(is_local ? flag : argument);
  }
  return kept;
}

bool are_same(const Json& ours, const Json& theirs) {
  return std::ranges::equal(ours, theirs, [](const Json& own, const Json& other) {
    return own.at("digest") == other.value("digest", Json());
  });
}

}  // namespace

StageRecord::StageRecord(const RecipeStage& stage, const settings::Table& table)
    : folder_(stage.output),
      arguments_(stage.arguments),
      shaping_(shaping(arguments_, table)),
      stored_(stored_in(folder_)),
      inputs_({{"files",
                described(files_of(inputs_of(table), folder_.parent_path()), stored_.json().value("inputs", Json()))}},
              "the stage's inputs") {}

Json StageRecord::result_files() const {
  return described(entries_in(folder_, is_model_file), stored_.json().value("files", Json()));
}

Json StageRecord::finished_result() const {
  const Json& stored = stored_.json();
  if (!stored.contains("result")) return nullptr;
  if (stored.contains("files")) {
    const bool unchanged = stored_.texts("shaping") == shaping_ &&
                           are_same(inputs_.json().at("files"), stored.value("inputs", Json())) &&
                           are_same(result_files(), stored.at("files"));
    return unchanged ? stored.at("result") : Json();
  }
  // Ferrule 0.1.0 wrote no digests. A checkpoint can stand in for them, and without one the flags must do.
  const bool has_only_weights = !RunFolder::newest_checkpoint(folder_) && !entries_in(folder_, is_weights_file).empty();
  return has_only_weights && stored_.texts("arguments") == arguments_ ? stored.at("result") : Json();
}

void StageRecord::write(const Json& result) const {
  write_json_file(folder_ / RunFolder::kStageFile, {{"arguments", arguments_},
                                                    {"shaping", shaping_},
                                                    {"result", result},
                                                    {"inputs", inputs_.json().at("files")},
                                                    {"files", result_files()}});
}

}  // namespace ferrule
