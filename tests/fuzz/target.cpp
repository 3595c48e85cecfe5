#include "fuzz/target.h"

#include <algorithm>
#include <stdexcept>

#include "core/error.h"
#include "fuzz/folder.h"

namespace ferrule::fuzz {

void require(bool holds, const char* property) {
  if (!holds) throw std::logic_error(std::string("it does not hold that ") + property);
}

std::string refusal_of(const Target& target, std::string_view input, const std::filesystem::path& folder) {
  const UnpackedFiles files(input, folder);
  try {
    target.read(folder);
    return "";
  } catch (const InputError& error) {
    require(*error.what() != '\0', "a refusal gives a reason");
    return error.what();
  }
}

std::vector<std::string> words_in(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of(" \n"), text.size());
    if (length > 0) words.emplace_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return words;
}

}  // namespace ferrule::fuzz
