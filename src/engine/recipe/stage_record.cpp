#include "engine/recipe/stage_record.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "core/os.h"
#include "train/output_files.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

Config stored_in(const fs::path& folder) {
  const fs::path file = folder / RunFolder::kStageFile;
  return fs::exists(file) ? Config::read(file) : Config(Json::object(), file.string());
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

// A recipe may go on with another machine.
std::vector<std::string> shaping(std::vector<std::string> arguments) {
  std::erase_if(arguments, [](const std::string& own) {
    return own.starts_with("--device=") || own.starts_with("--max-memory=") || own.starts_with("--threads=");
  });
  return arguments;
}

bool are_same(const Json& ours, const Json& theirs) {
  return std::ranges::equal(ours, theirs, [](const Json& own, const Json& other) {
    return own.at("digest") == other.value("digest", Json());
  });
}

}  // namespace

StageRecord::StageRecord(const RecipeStage& stage, const std::vector<JobInput>& inputs)
    : folder_(stage.output),
      arguments_(stage.arguments),
      stored_(stored_in(folder_)),
      inputs_({{"files", described(files_of(inputs, folder_.parent_path()), stored_.json().value("inputs", Json()))}},
              "the stage's inputs") {}

Json StageRecord::result_files() const {
  return described(entries_in(folder_, is_model_file), stored_.json().value("files", Json()));
}

Json StageRecord::finished_result() const {
  const Json& stored = stored_.json();
  if (shaping(stored_.texts("arguments")) != shaping(arguments_) || !stored.contains("result")) return nullptr;
  if (stored.contains("files")) {
    const bool unchanged = are_same(inputs_.json().at("files"), stored.value("inputs", Json())) &&
                           are_same(result_files(), stored.at("files"));
    return unchanged ? stored.at("result") : Json();
  }
  // Ferrule 0.1.0 wrote no digests. A checkpoint can stand in for them, and without one the flags must do.
  const bool has_only_weights = !RunFolder::newest_checkpoint(folder_) && !entries_in(folder_, is_weights_file).empty();
  return has_only_weights ? stored.at("result") : Json();
}

void StageRecord::write(const Json& result) const {
  write_json_file(folder_ / RunFolder::kStageFile, {{"arguments", arguments_},
                                                    {"result", result},
                                                    {"inputs", inputs_.json().at("files")},
                                                    {"files", result_files()}});
}

}  // namespace ferrule
