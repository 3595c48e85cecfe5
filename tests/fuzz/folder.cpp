#include "fuzz/folder.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/error.h"
#include "core/os.h"
#include "core/random.h"
#include "fuzz/target.h"

namespace ferrule::fuzz {
namespace {

constexpr std::string_view kMark = "==> ";
constexpr size_t kMaxFiles = 8;
constexpr size_t kMaxDataBytes = size_t{1} << 16;

std::string_view take_until(std::string_view& text, std::string_view end) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + end.size(), text.size()));
  return taken;
}

// Nothing is ever written outside the folder.
bool is_plain_name(std::string_view name) {
  return name.size() < 64 && !name.starts_with('.') &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-.") == std::string_view::npos;
}

void append_word(std::string& bytes, uint64_t word) { bytes.append(reinterpret_cast<const char*>(&word), sizeof word); }

std::string safetensors_file(std::string_view header, std::string_view data) {
  std::string bytes;
  append_word(bytes, header.size());
  return bytes.append(header).append(data);
}

// Tame values are finite in every float type. The others are zero or any bits, as the line's hash has it.
std::string values_for(std::string_view line, size_t bytes) {
  const uint64_t key = random_key(0, line);
  const uint64_t mask = key % 16 == 0 ? 0 : key % 16 == 1 ? ~uint64_t{0} : 0xBFBFBFBFBFBFBFBF;
  std::string values;
  while (values.size() < bytes) append_word(values, random_bits(key, values.size()) & mask);
  values.resize(bytes);
  return values;
}

std::string listed_tensors(std::string_view listing) {
  std::string header;
  std::string data;
  while (!listing.empty()) {
    const std::string_view line = take_until(listing, "\n");
    const std::vector<std::string> words = words_in(line);
    if (words.size() < 2) continue;
    const std::string& dtype = words[1];
    double bytes = dtype.ends_with("64") ? 8 : dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
    std::string shape;
    for (size_t index = 2; index < words.size(); ++index) {
      const uint64_t size = std::strtoull(words[index].c_str(), nullptr, 10);
      bytes *= static_cast<double>(size);
      shape += format_text("{}{}", shape.empty() ? "" : ",", size);
    }
    if (!(bytes <= static_cast<double>(kMaxDataBytes - data.size()))) continue;
    const size_t begin = data.size();
    data += values_for(line, static_cast<size_t>(bytes));
    header += format_text(R"({}"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", header.empty() ? "" : ",",
                          words[0], dtype, shape, begin, data.size());
  }
  return safetensors_file("{" + header + "}", data);
}

}  // namespace

UnpackedFiles::UnpackedFiles(std::string_view text, const std::filesystem::path& folder) {
  take_until(text, kMark);
  while (!text.empty() && paths_.size() < kMaxFiles) {
    const std::vector<std::string> title = words_in(take_until(text, "\n"));
    std::string_view body = take_until(text, kMark);
    if (title.empty() || !is_plain_name(title[0])) continue;
    os::File file(paths_.emplace_back(folder / title[0]), os::File::Mode::Replace);
    if (title.back() == "header") {
      const std::string_view header = take_until(body, "\n");
      file.write(safetensors_file(header, body));
    } else if (title.back() == "tensors") {
      file.write(listed_tensors(body));
    } else {
      file.write(body);
    }
  }
}

UnpackedFiles::~UnpackedFiles() {
  std::error_code ignored;
  for (const auto& path : paths_) std::filesystem::remove(path, ignored);
}

}  // namespace ferrule::fuzz
