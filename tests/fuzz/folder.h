#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace ferrule::fuzz {

// Writes the files that a text describes, and removes them with the object. Each starts with one of these lines:
//
//   ==> NAME           The bytes that follow, as they are.
//   ==> NAME header    A safetensors file: the next line is its header, and the rest is its data.
//   ==> NAME tensors   A sound safetensors file, from lines of "TENSOR DTYPE SIZE...", with random values.
//
// The last two let a mutation change a header or a shape without breaking the lengths and offsets around it.
class UnpackedFiles {
 public:
  UnpackedFiles(std::string_view text, const std::filesystem::path& folder);
  UnpackedFiles(const UnpackedFiles&) = delete;
  UnpackedFiles& operator=(const UnpackedFiles&) = delete;
  ~UnpackedFiles();

 private:
  std::vector<std::filesystem::path> paths_;
};

}  // namespace ferrule::fuzz
