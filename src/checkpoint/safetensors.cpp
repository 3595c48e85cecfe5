#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "checkpoint/model_files.h"
#include "checkpoint/safetensors_header.h"
#include "core/error.h"
#include "core/files.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

constexpr int64_t kConversionElements = int64_t{1} << 16;  // the buffer stays in a core's cache
constexpr size_t kPieceBytes = size_t{8} << 20;

int64_t count_of(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder, error)) names.push_back(entry.path().filename().string());
  if (error) throw InputError("cannot read the folder {}: {}", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

}  // namespace

int64_t StoredTensor::count() const { return count_of(shape); }

DType StoredTensor::float_dtype() const {
  if (dtype == "F32") return DType::F32;
  if (dtype == "BF16") return DType::BF16;
  if (dtype == "F16") return DType::F16;
  throw InputError("{}: tensor '{}' is stored as {}, which is not supported; use weights in F32, BF16 or F16",
                   file->path().string(), name, dtype);
}

void StoredTensor::read(int64_t first, int64_t count, void* target, DType as) const {
  if (first < 0 || count < 0 || count > this->count() - first) {
    throw Error("cannot read {} elements from element {} of tensor '{}' {}", count, first, name, shape_text(shape));
  }
  if (as == DType::I32 && dtype != "I32") {
    throw InputError("{}: tensor '{}' is stored as {}, not as I32", file->path().string(), name, dtype);
  }
  const DType stored = as == DType::I32 ? as : float_dtype();
  auto* output = static_cast<std::byte*>(target);
  const auto bytes = [](int64_t elements, DType type) { return static_cast<size_t>(elements) * size_of(type); };
  if (stored == as) {
    file->read_at(offset + bytes(first, stored), {output, bytes(count, stored)});
    return;
  }
  std::vector<std::byte> buffer(bytes(std::min(count, kConversionElements), stored));
  for (int64_t done = 0; done < count; done += kConversionElements) {
    const int64_t piece = std::min(kConversionElements, count - done);
    file->read_at(offset + bytes(first + done, stored), {buffer.data(), bytes(piece, stored)});
    convert_floats(buffer.data(), stored, output + bytes(done, as), as, static_cast<size_t>(piece));
  }
}

std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += format_text("{}{}", text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

TensorFiles TensorFiles::open_file(const fs::path& path) {
  TensorFiles files;
  files.add_file(path);
  files.sort_by_name();
  return files;
}

TensorFiles TensorFiles::open_model(const fs::path& folder) {
  const std::string first = first_weights_file(folder);
  if (first.empty()) refuse_missing_weights(folder.string(), names_in(folder));
  if (first != kShardIndexFile) return open_file(folder / first);

  const fs::path index = folder / first;
  const auto shard_of = read_shard_index(index);
  TensorFiles files;
  std::set<std::string> opened;
  for (const auto& [tensor, shard] : shard_of) {
    if (!opened.insert(shard).second) continue;
    if (!is_present(folder / shard)) {
      throw InputError("{} is missing; it should hold tensor '{}'", (folder / shard).string(), tensor);
    }
    files.add_file(folder / shard);
  }
  files.sort_by_name();
  for (const auto& [tensor, shard] : shard_of) {
    if (files.find(tensor) == nullptr) {
      throw InputError("{} is inconsistent: it places tensor '{}' in {}, which lacks it", index.string(), tensor,
                       shard);
    }
  }
  return files;
}

TensorFiles TensorFiles::open_listed(std::span<const Shard> shards) {
  TensorFiles files;
  for (const Shard& shard : shards) {
    // It stands in for the file, and fails every read.
    const os::File* nothing =
        files.files_.emplace_back(std::make_unique<os::File>("/dev/null", os::File::Mode::Read)).get();
    files.listed_[nothing] = shard.name;
    for (const auto& [name, dtype, shape, offset] : shard.tensors)
      files.tensors_.push_back({name, dtype, shape, nothing, offset});
  }
  files.sort_by_name();
  return files;
}

void TensorFiles::attach(const fs::path& folder, const std::string& shard) {
  TensorFiles opened = open_file(folder / shard);
  auto own = opened.tensors_.begin();
  for (StoredTensor& tensor : tensors_) {
    if (shard_of(tensor) != shard) continue;
    if (own == opened.tensors_.end() || tensor.name != own->name || tensor.offset != own->offset ||
        tensor.shape != own->shape || tensor.dtype != own->dtype)
      throw InputError("{} has changed since the job was planned", (folder / shard).string());
    tensor.file = own++->file;
  }
  listed_[files_.emplace_back(std::move(opened.files_.front())).get()] = shard;
}

Shard TensorFiles::list(const std::string& shard) const {
  Shard listed{shard};
  for (const auto& [name, dtype, shape, file, offset] : tensors_) {
    if (("/" + file->path().native()).ends_with("/" + shard)) listed.tensors.push_back({name, dtype, shape, offset});
  }
  return listed;
}

const StoredTensor* TensorFiles::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, std::less(), &StoredTensor::name);
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

std::string TensorFiles::stamp() const {
  std::string stamps;
  for (const auto& file : files_) {
    if (file->size() > 0) stamps += format_text("{} {}\n", fs::absolute(file->path()).string(), file->stamp());
  }
  return stamps;
}

void TensorFiles::rename(const std::function<std::string(const std::string& name)>& new_name) {
  for (StoredTensor& tensor : tensors_) tensor.name = new_name(tensor.name);
  std::erase_if(tensors_, [](const StoredTensor& tensor) { return tensor.name.empty(); });
  sort_by_name();
}

void TensorFiles::add_file(const fs::path& path) {
  // Opening a pipe would wait for a writer.
  if (std::error_code ignored; fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) {
    throw InputError("{} is not a regular file", path.string());
  }
  files_.push_back(std::make_unique<os::File>(path, os::File::Mode::Read));
  SafetensorsHeader header = read_safetensors_header(*files_.back());
  std::ranges::move(header.tensors, std::back_inserter(tensors_));
  metadata_.merge(header.metadata);
}

void TensorFiles::sort_by_name() {
  std::ranges::sort(tensors_, {}, &StoredTensor::name);
  const auto twin = std::ranges::adjacent_find(tensors_, {}, &StoredTensor::name);
  if (twin != tensors_.end()) {
    throw InputError("tensor '{}' is stored twice, in {} and in {}", twin->name, twin->file->path().string(),
                     std::next(twin)->file->path().string());
  }
}

void write_safetensors(const fs::path& path, std::span<const TensorToWrite> tensors,
                       const std::map<std::string, std::string>& metadata) {
  const std::vector<const TensorToWrite*> order = in_aligned_order(tensors);
  AtomicFile file(path);
  file.write(safetensors_header_bytes(order, metadata));
  std::vector<std::byte> piece;
  for (const TensorToWrite* tensor : order) {
    const int64_t count = count_of(tensor->shape);
    const auto step = static_cast<int64_t>(kPieceBytes / size_of(tensor->dtype));
    for (int64_t first = 0; first < count; first += step) {
      const int64_t length = std::min(step, count - first);
      piece.resize(static_cast<size_t>(length) * size_of(tensor->dtype));
      tensor->produce(first, length, piece.data());
      file.write(piece);
    }
  }
  file.commit();
}

}  // namespace ferrule
