#include "checkpoint/safetensors_header.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/model_files.h"
#include "core/error.h"
#include "core/files.h"
#include "core/tensor.h"

namespace ferrule {
namespace {

// Not core's Json: its lookups are linear, and large models have a hundred thousand tensors.
using SortedJson = nlohmann::json;

constexpr uint64_t kLengthBytes = 8;
constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxValues = 8'000'000;
constexpr uint64_t kMaxElements = uint64_t{1} << 56;  // so that a tensor's bits fit in 63

// Walks a text before it is parsed. The parser would keep the last of two equal keys, and take any amount of memory.
class JsonInspector final : public nlohmann::json_sax<SortedJson> {
 public:
  explicit JsonInspector(const std::string& origin) : origin_(origin) {}

  bool null() override { return count_value(); }
  bool boolean(bool) override { return count_value(); }
  bool number_integer(number_integer_t) override { return count_value(); }
  bool number_unsigned(number_unsigned_t) override { return count_value(); }
  bool number_float(number_float_t, const string_t&) override { return count_value(); }
  bool string(string_t&) override { return count_value(); }
  bool binary(binary_t&) override { return count_value(); }
  bool start_object(size_t) override { return descend(); }
  bool start_array(size_t) override { return descend(); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) throw InputError("{}: '{}' is listed twice", origin_, name);
    return true;
  }

  bool parse_error(size_t, const std::string&, const SortedJson::exception& error) override {
    const std::string_view message = error.what();
    throw InputError("{}: not valid JSON: {}", origin_, message.substr(message.find("] ") + 2, 300));
  }

 private:
  bool count_value() {
    if (++values_ > kMaxValues) throw InputError("{}: JSON holds more than {} values", origin_, kMaxValues);
    return true;
  }
  bool descend() {
    if (keys_.size() == kMaxDepth) throw InputError("{}: JSON is nested more than {} levels deep", origin_, kMaxDepth);
    keys_.emplace_back();
    return count_value();
  }
  bool ascend() {
    keys_.pop_back();
    return true;
  }

  const std::string& origin_;
  std::vector<std::set<std::string>> keys_;
  size_t values_ = 0;
};

SortedJson parse_object(const std::string& text, const std::string& origin) {
  JsonInspector inspector(origin);
  SortedJson::sax_parse(text, &inspector);
  SortedJson value = SortedJson::parse(text);
  if (!value.is_object()) throw InputError("{}: expected a JSON object, found {}", origin, value.type_name());
  return value;
}

// 0 for a name that the format does not define.
uint64_t bits_of(std::string_view dtype) {
  static const std::map<std::string_view, uint64_t> kBits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
      {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"I16", 16},
      {"U16", 16},    {"F16", 16},    {"BF16", 16},   {"I32", 32},        {"U32", 32},        {"F32", 32},
      {"C64", 64},    {"F64", 64},    {"I64", 64},    {"U64", 64}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

std::string_view stored_name(DType dtype) {
  switch (dtype) {
    case DType::BF16:
      return "BF16";
    case DType::F16:
      return "F16";
    case DType::I32:
      return "I32";
    case DType::U8:
      return "U8";
    case DType::U32:
      return "U32";
    case DType::F32:
      break;
  }
  return "F32";
}

uint64_t checked_count(std::span<const int64_t> shape, const std::string& subject) {
  uint64_t product = 1;  // of the sizes other than 0, so that no partial product overflows
  bool empty = false;
  for (const int64_t size : shape) {
    empty = empty || size == 0;
    if (size == 0) continue;
    if (size < 0 || static_cast<uint64_t>(size) > kMaxElements / product) {
      throw InputError("{} has the impossible shape {}", subject, shape_text(shape));
    }
    product *= static_cast<uint64_t>(size);
  }
  return empty ? 0 : product;
}

std::vector<int64_t> sizes_at(const SortedJson& entry, const char* key, const std::string& subject) {
  const auto is_size = [](const SortedJson& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= uint64_t{std::numeric_limits<int64_t>::max()};
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    throw InputError("{}: '{}' must be a list of whole numbers from 0 up", subject, key);
  }
  return list->get<std::vector<int64_t>>();
}

// A tensor with its range of bytes, counted from the end of the header.
struct Entry {
  StoredTensor tensor;
  uint64_t begin = 0;
  uint64_t end = 0;
};

Entry parse_entry(const std::string& name, const SortedJson& entry, const std::string& origin) {
  const std::string subject = format_text("{}: tensor '{}'", origin, name);
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) throw InputError("{} has no dtype", subject);
  StoredTensor tensor{name, dtype->get<std::string>(), sizes_at(entry, "shape", subject)};
  const uint64_t item_bits = bits_of(tensor.dtype);
  if (item_bits == 0) throw InputError("{} has the unknown dtype '{}'", subject, tensor.dtype);

  const std::vector<int64_t> range = sizes_at(entry, "data_offsets", subject);
  if (range.size() != 2 || range[0] > range[1]) {
    throw InputError("{}: 'data_offsets' must be [begin, end], not {}", subject, shape_text(range));
  }
  const uint64_t bits = checked_count(tensor.shape, subject) * item_bits;
  if (bits % 8 != 0 || bits / 8 != static_cast<uint64_t>(range[1] - range[0])) {
    throw InputError("{} is given {} bytes, but {} {} takes {}", subject, range[1] - range[0], tensor.dtype,
                     shape_text(tensor.shape), static_cast<double>(bits) / 8);
  }
  return {std::move(tensor), static_cast<uint64_t>(range[0]), static_cast<uint64_t>(range[1])};
}

std::map<std::string, std::string> parse_strings(const SortedJson& object, const std::string& subject) {
  const auto is_text = [](const SortedJson& value) { return value.is_string(); };
  if (!object.is_object() || !std::all_of(object.begin(), object.end(), is_text)) {
    throw InputError("{} must map names to strings", subject);
  }
  return object.get<std::map<std::string, std::string>>();
}

std::string read_header_text(const os::File& file) {
  const std::string origin = file.path().string();
  const uint64_t size = file.size();
  if (size < kLengthBytes)
    throw InputError("{} is cut short: it has {} bytes; copy or download it again", origin, size);
  std::array<char, kLengthBytes> start{};
  file.read_at(0, std::as_writable_bytes(std::span(start)));
  uint64_t length = 0;
  for (size_t i = 0; i < start.size(); ++i) length |= uint64_t{static_cast<unsigned char>(start[i])} << (8 * i);

  if (length > kMaxHeaderBytes) {
    const std::string_view magic(start.data(), start.size());
    if (magic == "version ") throw InputError("{} is a Git LFS pointer, not the weights; run 'git lfs pull'", origin);
    if (magic.starts_with("GGUF")) throw InputError("{} is a GGUF file; only safetensors is supported", origin);
    if (magic.starts_with("PK")) throw InputError("{} is a zip or PyTorch file; only safetensors is supported", origin);
    throw InputError("{} is not a safetensors file: it claims a header of {} bytes, and the limit is {}", origin,
                     length, kMaxHeaderBytes);
  }
  if (kLengthBytes + length > size) {
    throw InputError("{} is cut short: it has {} bytes, and its header alone takes {}; copy or download it again",
                     origin, size, kLengthBytes + length);
  }
  std::string text(length, '\0');
  file.read_at(kLengthBytes, std::as_writable_bytes(std::span(text)));
  return text;
}

void check_tiling(std::span<const Entry> sorted, uint64_t data_start, const os::File& file) {
  const std::string origin = file.path().string();
  uint64_t end = 0;
  for (const Entry& entry : sorted) {
    if (entry.begin != end) {
      throw InputError("{} is inconsistent: tensor '{}' starts at offset {}, but what precedes it ends at {}", origin,
                       entry.tensor.name, entry.begin, end);
    }
    end = entry.end;
  }
  const uint64_t size = file.size();
  const auto cut = std::ranges::find_if(sorted, [&](const Entry& entry) { return data_start + entry.end > size; });
  if (cut != sorted.end()) {
    throw InputError("{} is cut short at tensor '{}': it has {} of {} bytes; copy or download it again", origin,
                     cut->tensor.name, size, data_start + end);
  }
  if (data_start + end < size) {
    throw InputError("{} is inconsistent: {} bytes follow its last tensor", origin, size - data_start - end);
  }
}

}  // namespace

SafetensorsHeader read_safetensors_header(const os::File& file) {
  const std::string origin = file.path().string();
  const std::string text = read_header_text(file);
  const SortedJson listing = parse_object(text, origin);

  SafetensorsHeader header;
  std::vector<Entry> entries;
  for (const auto& [name, entry] : listing.items()) {
    if (name != "__metadata__") {
      entries.push_back(parse_entry(name, entry, origin));
    } else if (!entry.is_null()) {
      header.metadata = parse_strings(entry, origin + ": '__metadata__'");
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  const uint64_t data_start = kLengthBytes + text.size();
  check_tiling(entries, data_start, file);
  for (Entry& entry : entries) {
    entry.tensor.file = &file;
    entry.tensor.offset = data_start + entry.begin;
    header.tensors.push_back(std::move(entry.tensor));
  }
  return header;
}

std::vector<const TensorToWrite*> in_aligned_order(std::span<const TensorToWrite> tensors) {
  std::vector<const TensorToWrite*> order;
  for (const TensorToWrite& tensor : tensors) order.push_back(&tensor);
  std::ranges::stable_sort(order, std::greater(), [](const TensorToWrite* tensor) { return size_of(tensor->dtype); });
  return order;
}

std::string safetensors_header_bytes(std::span<const TensorToWrite* const> tensors,
                                     const std::map<std::string, std::string>& metadata) {
  SortedJson listing = SortedJson::object();
  listing["__metadata__"] = metadata;
  uint64_t end = 0;
  for (const TensorToWrite* tensor : tensors) {
    if (listing.contains(tensor->name)) throw Error("cannot write two entries called '{}'", tensor->name);
    const uint64_t begin = end;
    end += checked_count(tensor->shape, format_text("tensor '{}'", tensor->name)) * size_of(tensor->dtype);
    listing[tensor->name] = {
        {"dtype", stored_name(tensor->dtype)}, {"shape", tensor->shape}, {"data_offsets", {begin, end}}};
  }
  // Transformers refuses metadata that lacks a format, but not the absence of metadata.
  if (metadata.empty()) listing.erase("__metadata__");

  std::string text = listing.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
  text.resize(round_up<size_t>(text.size(), 8), ' ');
  if (text.size() > kMaxHeaderBytes) throw Error("a safetensors header of {} bytes is over the limit", text.size());
  std::string bytes;
  for (size_t i = 0; i < kLengthBytes; ++i) bytes += static_cast<char>(uint64_t{text.size()} >> (8 * i));
  return bytes + text;
}

std::map<std::string, std::string> read_shard_index(const std::filesystem::path& path) {
  const std::string origin = path.string();
  SortedJson index = parse_object(read_regular_file(path, kMaxHeaderBytes), origin);
  auto shards = parse_strings(index["weight_map"], origin + ": 'weight_map'");
  if (shards.empty()) throw InputError("{}: 'weight_map' lists no tensors", origin);
  for (const auto& [tensor, shard] : shards) {
    if (!stays_in_folder(shard)) {
      throw InputError("{}: the shard {:?} of tensor '{}' is not a file inside the folder", origin, shard, tensor);
    }
  }
  return shards;
}

std::set<std::string> shards_of(const std::filesystem::path& folder) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : read_shard_index(folder / kShardIndexFile)) shards.insert(shard);
  return shards;
}

}  // namespace ferrule
