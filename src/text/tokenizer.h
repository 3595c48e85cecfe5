#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule {

// A BPE tokenizer in Hugging Face's format. Several threads may use one at once.
class Tokenizer {
 public:
  // Reads tokenizer.json, and tokenizer_config.json and special_tokens_map.json where they exist.
  // Throws InputError that names any component it does not support.
  static Tokenizer load(const std::filesystem::path& folder) { return load(folder, folder); }
  // The same, with the two configs from another folder.
  static Tokenizer load(const std::filesystem::path& folder, const std::filesystem::path& config_folder);

  struct Encoding {
    bool add_special_tokens = false;
    bool continuation = false;  // as in encode_continuation()
    bool escaped = false;       // the text may hold text::kEscape, after which no added token starts
    size_t limit = SIZE_MAX;    // only the first `limit` ids are wanted, and the rest of the text is not read
  };
  struct Added {
    std::string content;
    int32_t id = 0;
    bool special = false;
  };

  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // `add_special_tokens` adds what the model expects around plain text, such as BOS. A rendered chat has its own.
  // Throws InputError if the text is not UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;
  // For text that carries on from ids encoded earlier: adds no special tokens and no leading space.
  std::vector<int32_t> encode_continuation(std::string_view text) const;
  std::vector<int32_t> encode_as(std::string_view text, const Encoding& encoding) const;
  // Keeps special tokens. Ids that have no token give nothing, since an embedding may have spare rows.
  // Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const int32_t> ids) const;
  // What an id adds in the middle of a text. It may be a part of a character.
  std::string bytes_of(int32_t id) const;
  // Whether the tokenizer's files mark it as one that steers the model.
  bool is_special(int32_t id) const;
  // The tokens that are cut out of a text whole, before BPE.
  std::span<const Added> added_tokens() const;

  std::optional<int32_t> id_of(std::string_view token) const;
  // The largest id plus one.
  size_t size() const;
  std::optional<int32_t> eos_id() const;
  // What `add_special_tokens` puts before the text.
  std::span<const int32_t> leading_ids() const;

 private:
  friend class StreamDecoder;
  struct Parts;

  explicit Tokenizer(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

// Decodes one token at a time, holding back the bytes of an incomplete character. The pieces add up to
// Tokenizer::decode of all the ids. The tokenizer must outlive it.
class StreamDecoder {
 public:
  explicit StreamDecoder(const Tokenizer& tokenizer);
  StreamDecoder(StreamDecoder&&) noexcept;
  StreamDecoder& operator=(StreamDecoder&&) noexcept;
  ~StreamDecoder();

  std::string push(int32_t id);
  // What was still held back. The decoder then starts a new text.
  std::string finish();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace ferrule
