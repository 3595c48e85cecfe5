#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/component.h"
#include "text/tokenizer_file.h"
#include "text/vocabulary.h"

namespace ferrule::text {

// Byte-pair encoding of one word: the adjacent pair of lowest rank merges first, and of equals the leftmost.
class Bpe {
 public:
  // Buffers that encode() reuses from word to word.
  struct Workspace {
    struct Symbol {
      int32_t id;
      int32_t previous;
      int32_t next;
      uint32_t rank;  // of the merge with the next symbol
      int32_t merged;
    };
    std::vector<int32_t> characters;
    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;  // rank, then position
  };

  Bpe(const Component& model, Vocabulary vocabulary, const MergeList& merges);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  void encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids) const;

 private:
  static constexpr int32_t kNone = -1;
  static constexpr uint32_t kNoRank = UINT32_MAX;

  struct Merge {
    int32_t left = kNone;
    int32_t right = kNone;
    uint32_t rank = kNoRank;
    int32_t merged = kNone;
  };

  size_t slot_of(int32_t left, int32_t right) const;
  int32_t id_of_character(std::string_view character) const;
  void append_characters(std::string_view word, std::vector<int32_t>& ids) const;
  bool may_join(int32_t left, int32_t right) const;
  void merge(std::span<const int32_t> characters, Workspace& workspace, std::vector<int32_t>& ids) const;

  Vocabulary vocabulary_;
  std::vector<Merge> merges_;                 // open addressing, half full
  std::vector<bool> seams_;                   // by hash, the pairs of characters that some merge brings together
  std::array<int32_t, 512> character_ids_{};  // covers the byte-level alphabet
  std::array<int32_t, 256> byte_ids_{};       // <0xNN>, under byte fallback
  std::optional<int32_t> unknown_id_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace ferrule::text
