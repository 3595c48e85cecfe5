#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace ferrule {

class TensorFiles;

// Models declare their tensors as "model.embed_tokens.weight", "model.layers.0..." and "lm_head.weight". A multimodal
// checkpoint nests the decoder under another prefix, an embedding model's has none, and some files call a few modules
// otherwise.
class StoredNames {
 public:
  // Each is one or more whole components of a name, such as "feed_forward.w1".
  struct Renamed {
    std::string_view declared;
    std::string_view stored;
  };

  constexpr StoredNames() : StoredNames(kBody, kHead) {}
  // The usual names, but for these modules. The list must outlive the result.
  constexpr explicit StoredNames(std::span<const Renamed> modules) : StoredNames(kBody, kHead, modules) {}
  // As transformers and mlx-lm name the decoder of a multimodal family.
  static constexpr StoredNames nested_for_transformers() { return {"model.language_model.", kHead}; }
  static constexpr StoredNames nested_for_mlx() { return {"language_model.model.", "language_model.lm_head"}; }
  // As models that descend from Mamba's code do: "backbone.embeddings.weight" and "backbone.layers.0...".
  static constexpr StoredNames backbone() { return {"backbone.", kHead, kEmbeddings}; }

  // By the name of the embedding. The renamed modules of `own`, a family's names, count if the files have any of them.
  static StoredNames of_checkpoint(const TensorFiles& files, const StoredNames& own = {});
  // By any name that lies in a decoder with other names. `prefix` is what an adapter's tool puts before all names.
  static StoredNames of_adapter(const TensorFiles& files, std::string_view prefix);

  bool is_plain() const { return body_ == kBody && modules_.empty(); }
  // Whether the decoder lies inside a multimodal model.
  bool is_nested() const { return body_.find("language_model.") != std::string_view::npos; }
  // Whether the decoder was saved by itself, without the class that adds a head.
  bool is_bare() const { return body_.empty(); }

  // Transformers' classes, and so PEFT's adapters, have the renamed modules but the usual prefixes.
  StoredNames in_transformers() const { return StoredNames(modules_); }

  std::string stored(std::string_view declared) const;
  // Empty for a tensor outside the decoder and its head.
  std::optional<std::string> declared(std::string_view stored) const;

 private:
  static constexpr std::string_view kBody = "model.";
  static constexpr std::string_view kHead = "lm_head";
  static constexpr Renamed kEmbeddings[] = {{"embed_tokens", "embeddings"}};

  constexpr StoredNames(std::string_view body, std::string_view head, std::span<const Renamed> modules = {})
      : body_(body), head_(head), modules_(modules) {}

  std::string_view body_;
  std::string_view head_;
  std::span<const Renamed> modules_;
};

// Whether the tensor or module lies in the image or audio encoder of a multimodal checkpoint, or in its projector.
bool is_in_vision_tower(std::string_view stored);

}  // namespace ferrule
