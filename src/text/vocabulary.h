#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::text {

constexpr int64_t kMaxTokenId = (1 << 22) - 1;
constexpr size_t kMaxTokenBytes = size_t{16} << 10;

// Tokens and their ids, looked up either way. Flat arrays keep it to about 30 bytes a token.
class Vocabulary {
 public:
  // A later entry takes over its token and its id. Throws InputError past the limits above.
  void add(std::string_view token, int64_t id);

  std::optional<int32_t> id_of(std::string_view token) const;
  std::optional<std::string_view> token_of(int32_t id) const;
  // The largest id plus one.
  size_t size() const { return entry_of_id_.size(); }

 private:
  struct Entry {
    uint32_t offset;
    uint32_t length;
    int32_t id;
  };
  static constexpr uint32_t kNoEntry = UINT32_MAX;

  std::string_view text_of(uint32_t entry) const;
  size_t slot_of(std::string_view token) const;

  std::string characters_;
  std::vector<Entry> entries_;
  std::vector<uint32_t> entry_of_id_;
  std::vector<uint32_t> slots_ = std::vector<uint32_t>(16, kNoEntry);  // open addressing, at most half full
};

}  // namespace ferrule::text
