#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::fuzz {

// One reader of a model folder. An input is a whole folder as one text; see folder.h.
struct Target {
  // Reads the folder and uses what it read. The only failure allowed is an InputError.
  void (*read)(const std::filesystem::path& folder);
  std::vector<std::string> seeds;  // each is accepted
  std::vector<std::string> words;  // what mutations draw on besides the seeds
};

Target safetensors_target();
Target config_target();
Target tokenizer_target();
Target template_target();
Target adapter_target();

// For what must hold of an accepted input. Throws std::logic_error.
void require(bool holds, const char* property);

// Unpacks the input into `folder` and reads it. Returns the refusal, which is empty if it was accepted.
std::string refusal_of(const Target& target, std::string_view input, const std::filesystem::path& folder);

// The parts of a text between its spaces and line ends.
std::vector<std::string> words_in(std::string_view text);

}  // namespace ferrule::fuzz
