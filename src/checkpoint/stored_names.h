#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ferrule {

class TensorFiles;

// Models declare their tensors as "model.layers.0..." and "lm_head.weight". A multimodal checkpoint nests the decoder
// under another prefix, and an embedding model's has none.
class StoredNames {
 public:
  StoredNames() = default;
  // By the name of the embedding.
  static StoredNames of_checkpoint(const TensorFiles& files);
  // By any name that lies in a nested decoder. `prefix` is what an adapter's tool puts before all names.
  static StoredNames of_adapter(const TensorFiles& files, std::string_view prefix);
  // As mlx-lm names the decoder of a multimodal family.
  static StoredNames nested_for_mlx();

  bool is_plain() const { return body_ == kBody; }
  // Whether the decoder was saved by itself, without the class that adds a head.
  bool is_bare() const { return body_.empty(); }

  std::string stored(std::string_view declared) const;
  // Empty for a tensor outside the decoder and its head.
  std::optional<std::string> declared(std::string_view stored) const;

 private:
  static constexpr std::string_view kBody = "model.";
  static constexpr std::string_view kHead = "lm_head";

  constexpr StoredNames(std::string_view body, std::string_view head) : body_(body), head_(head) {}
  static StoredNames nested_for_transformers();

  std::string_view body_ = kBody;
  std::string_view head_ = kHead;
};

// Whether the tensor or module lies in the image encoder of a multimodal checkpoint.
bool is_in_vision_tower(std::string_view stored);

}  // namespace ferrule
