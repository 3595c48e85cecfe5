#include "convert/gguf.h"

#include <cmath>
#include <map>

#include "convert/vocabulary.h"
#include "core/log.h"

namespace ferrule {
namespace {

using gguf::Type;

GgufForm gguf_form_of(const Config& config) {
  const Family& family = family_of(config);
  if (family.gguf_form != nullptr) return family.gguf_form(with_family_defaults(config));
  config.refuse("model_type", "but GGUF is written only for " +
                                  family_names([](const Family& other) { return other.gguf_form != nullptr; }));
}

std::string gguf_name(const SourceTensor& tensor) {
  static const std::map<std::string_view, std::string> kModules = {{"model.embed_tokens", "token_embd"},
                                                                   {"model.norm", "output_norm"},
                                                                   {"lm_head", "output"},
                                                                   {"input_layernorm", "attn_norm"},
                                                                   {"self_attn.q_proj", "attn_q"},
                                                                   {"self_attn.k_proj", "attn_k"},
                                                                   {"self_attn.v_proj", "attn_v"},
                                                                   {"self_attn.o_proj", "attn_output"},
                                                                   {"self_attn.q_norm", "attn_q_norm"},
                                                                   {"self_attn.k_norm", "attn_k_norm"},
                                                                   {"post_attention_layernorm", "ffn_norm"},
                                                                   {"mlp.gate_proj", "ffn_gate"},
                                                                   {"mlp.up_proj", "ffn_up"},
                                                                   {"mlp.down_proj", "ffn_down"}};
  constexpr std::string_view kLayers = "model.layers.";
  const std::string module = tensor.module();
  const size_t start = module.starts_with(kLayers) ? module.find('.', kLayers.size()) + 1 : 0;
  const auto found = kModules.find(module.substr(start));
  if (found == kModules.end()) throw InputError("GGUF has no name for the tensor {}; use --format hf", tensor.name);
  const std::string block = start > 0 ? "blk." + module.substr(kLayers.size(), start - kLayers.size()) : "";
  return block + found->second + tensor.name.substr(module.size());
}

Type float_type(DType dtype) { return dtype == DType::F32 ? Type::F32 : dtype == DType::F16 ? Type::F16 : Type::BF16; }

// llama.cpp's numbers for a file that is mostly of this type.
int64_t file_type(Type type) { return type == Type::Q8_0 ? 7 : type == Type::BF16 ? 32 : static_cast<int64_t>(type); }

void add_dimensions(const Config& config, const GroupedSettings& settings, const std::string& prefix,
                    gguf::Metadata& metadata) {
  const bool windowed = settings.rope.effective_window(settings.shape.window) > 0;
  if (windowed) {
    notice("llama.cpp ignores this model's sliding window, so the file gives its {} tokens as the context",
           settings.shape.window);
  }
  metadata.add_count(prefix + "context_length", windowed ? settings.shape.window : settings.rope.context);
  metadata.add_count(prefix + "vocab_size", config.size("vocab_size"));
  metadata.add_count(prefix + "block_count", config.size("num_hidden_layers"));
  metadata.add_count(prefix + "embedding_length", config.size("hidden_size"));
  metadata.add_count(prefix + "feed_forward_length", config.size("intermediate_size"));
  metadata.add_count(prefix + "attention.head_count", settings.shape.heads);
  metadata.add_count(prefix + "attention.head_count_kv", settings.shape.kv_heads);
  metadata.add_count(prefix + "attention.key_length", settings.shape.head_dim);
  metadata.add_count(prefix + "attention.value_length", settings.shape.head_dim);
  metadata.add_number(prefix + "attention.layer_norm_rms_epsilon", settings.norm.eps);
  metadata.add_count(prefix + "rope.dimension_count", settings.shape.head_dim);
  metadata.add_number(prefix + "rope.freq_base", settings.rope.theta);
}

void add_yarn(const GroupedSettings& settings, const std::string& prefix, gguf::Metadata& metadata) {
  const Config& yarn = settings.rope.scaling;
  constexpr std::string_view kReason = "which llama.cpp would ignore; use --format hf";
  if (yarn.positive("beta_fast", 32) != 32) yarn.refuse("beta_fast", kReason);
  if (yarn.positive("beta_slow", 1) != 1) yarn.refuse("beta_slow", kReason);
  if (!yarn.flag("truncate", true)) yarn.refuse("truncate", kReason);
  if (settings.rope.factor < 1) yarn.refuse("factor", "but must be at least 1 for llama.cpp");
  metadata.add_count(prefix + "rope.scaling.original_context_length", settings.rope.original_context);
  // llama.cpp applies the usual magnitude by itself, and this on top.
  const auto usual = static_cast<float>(1 + 0.1 * std::log(settings.rope.factor));
  if (const float magnitude = settings.rope.magnitude; magnitude != usual) {
    metadata.add_number(prefix + "rope.scaling.attn_factor", magnitude / usual);
  }
}

// Llama 3's scaling has no keys. A tensor says by how much each frequency is slowed.
gguf::TensorEntry frequency_divisors(const GroupedSettings& settings) {
  std::vector<float> values = settings.rope.frequencies;
  for (size_t i = 0; i < values.size(); ++i) {
    const double exponent = -2 * static_cast<double>(i) / static_cast<double>(settings.shape.head_dim);
    values[i] = static_cast<float>(std::pow(settings.rope.theta, exponent) / values[i]);
  }
  return {"rope_freqs.weight", {std::ssize(values)}, Type::F32, values};
}

std::string model_name(const std::string& folder_or_hub_id) {
  const std::filesystem::path path = std::filesystem::absolute(folder_or_hub_id).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

}  // namespace

ConversionPlan plan_gguf(const ConvertSource& source, const ConvertOptions& options, const TextOptions& text,
                         const std::string& file_name) {
  const Config& config = source.config();
  const GgufForm form = gguf_form_of(config);
  const GroupedSettings& settings = form.attention;
  const std::string architecture(form.architecture);
  const std::string prefix = architecture + '.';
  const DType dtype = options.dtype.value_or(source.dtype());
  const Type wanted = options.quantize == "q8_0"   ? Type::Q8_0
                      : options.quantize == "q4_0" ? Type::Q4_0
                                                   : float_type(dtype);

  gguf::Metadata metadata;
  metadata.add_text("general.architecture", architecture);
  metadata.add_text("general.type", "model");
  metadata.add_text("general.name", model_name(options.model));
  metadata.add_count("general.file_type", file_type(wanted));
  metadata.add_count("general.quantization_version", 2);
  add_dimensions(config, settings, prefix, metadata);
  std::vector<gguf::TensorEntry> entries;
  if (settings.rope.type == "linear" || settings.rope.type == "yarn") {
    metadata.add_text(prefix + "rope.scaling.type", settings.rope.type);
    metadata.add_number(prefix + "rope.scaling.factor", settings.rope.factor);
    if (settings.rope.type == "yarn") add_yarn(settings, prefix, metadata);
  } else if (settings.rope.type == "llama3" && architecture == "llama") {
    entries.push_back(frequency_divisors(settings));
  } else if (settings.rope.type != "default") {
    throw InputError("{}: llama.cpp has no RoPE scaling '{}' for {}; use --format hf", config.origin(),
                     settings.rope.type, architecture);
  }
  if (options.random_weights && !std::filesystem::exists(source.folder() / "tokenizer.json")) {
    metadata.add_text("tokenizer.ggml.model", "none");  // enough for llama-bench
  } else {
    add_gguf_vocabulary(text, config, metadata);
  }

  ConversionPlan plan;
  const std::string head = config.flag("tie_word_embeddings", false) ? Model::kEmbeddingName : Model::kHeadName;
  size_t too_narrow = 0;
  for (const SourceTensor& tensor : source.tensors()) {
    const DType own = tensor.is_matrix() ? dtype : DType::F32;
    OutputTensor& output = plan.tensors.emplace_back(OutputTensor{&tensor, WeightFormat{.dtype = own}});
    gguf::TensorEntry& entry =
        entries.emplace_back(gguf::TensorEntry{gguf_name(tensor), tensor.shape, float_type(own)});
    if (gguf::is_quantized(wanted) && tensor.is_matrix()) {
      // The head suffers most from 4 bits, so llama.cpp's own quantizer spares it too.
      if (tensor.cols() % gguf::kBlockValues == 0)
        output.encoding = entry.type = tensor.name == head ? Type::Q8_0 : wanted;
      too_narrow += gguf::is_quantized(entry.type) ? 0 : 1;
    }
    const bool rotated = tensor.module().ends_with(".q_proj") || tensor.module().ends_with(".k_proj");
    if (rotated && form.rotates_neighbours) output.interleaved_head = settings.shape.head_dim;
  }
  if (too_narrow > 0) notice("{} matrices are not quantized, since blocks of 32 do not divide their rows", too_narrow);

  gguf::Layout layout = gguf::lay_out_file(file_name, metadata, entries);
  const size_t first = entries.size() - plan.tensors.size();
  for (size_t i = 0; i < plan.tensors.size(); ++i) plan.tensors[i].planes = {{0, layout.offsets[first + i]}};
  plan.files.push_back(std::move(layout.file));
  return plan;
}

}  // namespace ferrule
