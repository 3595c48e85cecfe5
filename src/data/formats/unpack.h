#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

// Streams of bytes out of compressed files and archives. One that is damaged or cut throws InputError with its name.
namespace ferrule::data {

// Fills the start of `target`, and returns how many bytes that is: 0 at the end.
using ReadBytes = std::function<size_t(std::span<char> target)>;

// Fills all of `target`, unless the stream ends first.
size_t read_fully(const ReadBytes& read, std::span<char> target);

// Undoes gzip, zstd, xz, bzip2 or LZ4, and passes other bytes through.
ReadBytes decompressed(const std::string& name, ReadBytes read);
// The same for a file or a pipe.
ReadBytes open_decompressed(const std::filesystem::path& path);

class Unpacker;

// Goes once through the files of a zip, 7z or tar archive.
class Archive {
 public:
  explicit Archive(const std::filesystem::path& path);

  // Its relative path, or nothing after the last.
  std::optional<std::string> next_file();
  // Of the current file.
  ReadBytes contents() const;

 private:
  std::shared_ptr<Unpacker> unpacker_;
};

}  // namespace ferrule::data
