#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/os.h"

namespace ferrule {

// A tensor in a safetensors file. It lives as long as the TensorFiles that lists it.
struct StoredTensor {
  std::string name;
  std::string dtype;  // as stored, such as "BF16"
  std::vector<int64_t> shape;
  const os::File* file = nullptr;
  uint64_t offset = 0;  // from the start of the file

  int64_t count() const;
  // Throws InputError, naming the tensor, unless it is stored as F32, BF16 or F16.
  DType float_dtype() const;
  // Copies elements [first, first + count) to `target`, converting floats to `as`; I32 is read as I32 only.
  // Several threads may read at once. Nothing is mapped, so a file that shrinks is an error and not a SIGBUS.
  void read(int64_t first, int64_t count, void* target, DType as) const;
};

// A checkpoint's file, as a machine that lacks it needs to know it.
struct Shard {
  struct Entry {
    std::string name;
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t offset = 0;

    bool operator==(const Entry&) const = default;
    void fields(auto& io) { io(name, dtype, shape, offset); }
  };

  std::string name;
  std::vector<Entry> tensors;  // sorted by name
  uint64_t sample = 0;         // a hash of some of its bytes; 0 where none were seen

  void fields(auto& io) { io(name, tensors, sample); }
};

// "[576, 1536]", for messages.
std::string shape_text(std::span<const int64_t> shape);

// The tensors of one or more open safetensors files. Opening checks all that a header can get wrong.
class TensorFiles {
 public:
  static TensorFiles open_file(const std::filesystem::path& path);
  // The folder's model.safetensors, or else the shards that model.safetensors.index.json names.
  static TensorFiles open_model(const std::filesystem::path& folder);
  // No tensor can be read until its shard is attached.
  static TensorFiles open_listed(std::span<const Shard> shards);
  // Throws InputError unless the file is as it was listed.
  void attach(const std::filesystem::path& folder, const std::string& shard);
  bool is_listed() const { return !listed_.empty(); }
  const std::string& shard_of(const StoredTensor& tensor) const { return listed_.at(tensor.file); }
  // The tensors of the one file whose path ends in this name.
  Shard list(const std::string& shard) const;

  // Null if there is no such tensor.
  const StoredTensor* find(std::string_view name) const;
  // Sorted by name.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  // Differs whenever a file is another, or has been written to.
  std::string stamp() const;
  // Gives each tensor the name that `new_name` makes of its own, and drops those for which that is empty.
  void rename(const std::function<std::string(const std::string& name)>& new_name);

 private:
  void add_file(const std::filesystem::path& path);
  void sort_by_name();

  std::vector<std::unique_ptr<os::File>> files_;
  std::map<const os::File*, std::string> listed_;  // the shards' names, if they were opened from a list
  std::vector<StoredTensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

struct TensorToWrite {
  std::string name;
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  // Puts elements [first, first + count), in `dtype`, at `target`. Called in order, for at most 8 MiB at a time.
  std::function<void(int64_t first, int64_t count, void* target)> produce;
};

// Replaces the file whole or not at all. Transformers wants the metadata {"format", "pt"}.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorToWrite> tensors,
                       const std::map<std::string, std::string>& metadata);

}  // namespace ferrule
