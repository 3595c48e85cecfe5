#include "workers/wire.h"

#include <algorithm>
#include <cstring>

#include "core/wire.h"
#include "jobs/serve_job.h"

namespace ferrule {

void fields(auto& io, ModelOptions& v) {
  io(v.device, v.all_gpus, v.offload, v.offload_folder, v.precision, v.max_memory.by_pool(), v.max_context, v.threads,
     v.seed, v.compile, v.random_weights, v.allow_other_base, v.chat_template, v.allow_special_tokens);
}
void fields(auto& io, ServeOptions& v) {
  io(v.model, v.max_sequences, v.cache_tokens, v.quantize_cache, v.adapter_slots, v.reuse_prefixes,
     v.memory_cache_bytes, v.disk_cache, v.disk_cache_bytes);
}
void fields(auto& io, Sampling& v) {
  io(v.temperature, v.top_k, v.top_p, v.min_p, v.repetition_penalty, v.frequency_penalty, v.presence_penalty, v.seed,
     v.bias);
}
void fields(auto& io, GenerationRequest& v) {
  io(v.prompt, v.sampling, v.max_tokens, v.stop_ids, v.stop_on_repetition, v.generated, v.alternatives, v.adapter,
     v.embed, v.group, v.score_prompt, v.scored, v.shared_length);
}
void fields(auto& io, Update& v) {
  io(v.request, v.token, v.alternatives, v.cached_tokens, v.ending, v.error, v.embedding, v.prompt_scores);
}

}  // namespace ferrule

namespace ferrule::workers {

using wire::Length;

void fields(auto& io, Variant& v) { io(v.quantize, v.layers_only, v.adapter); }
void fields(auto& io, Setup& v) {
  io(v.model, v.device, v.context, v.adapter_rank, v.alone, v.taken, v.variant, v.files);
}
void fields(auto& io, Add& v) { io(v.id, v.order.request, v.order.grammar, v.order.adapter, v.order.base_text); }
void fields(auto& io, Failure& v) { io(v.message, v.lacks_memory, v.needed_bytes, v.available_bytes, v.files_changed); }
void fields(auto& io, Planned& v) {
  io(v.device, v.pool, v.peaks, v.budgets, v.context, v.cache_tokens, v.max_sequences, v.cramped, v.misfit, v.ranks);
}
void fields(auto& io, Compiled& v) { io(v.id, v.error); }
void fields(auto& io, Stepped& v) { io(v.updates, v.running, v.stats); }

template <class Message>
std::string encode(const Message& message) {
  wire::Writer writer;
  writer(Length{}, message);
  const size_t size = writer.bytes.size() - sizeof(Length);
  if (size > FrameReader::kMaxFrameBytes) throw Error("a message of {} is too large to send", format_bytes(size));
  const auto length = static_cast<Length>(size);
  std::memcpy(writer.bytes.data(), &length, sizeof(length));
  return std::move(writer.bytes);
}

template <class Message>
Message decode(std::string_view bytes) {
  return wire::unpack<Message>(bytes);
}

template std::string encode(const Command&);
template std::string encode(const Report&);
template std::string encode(const ServeOptions&);
template Command decode(std::string_view);
template Report decode(std::string_view);
template ServeOptions decode(std::string_view);

bool FrameReader::fill(size_t bytes) {
  constexpr size_t kBlockBytes = size_t{1} << 16;
  if (end_ - start_ >= bytes) return true;
  std::memmove(buffer_.data(), buffer_.data() + start_, end_ - start_);
  end_ -= std::exchange(start_, 0);
  if (buffer_.size() < bytes) buffer_.resize(std::max(bytes, kBlockBytes));
  while (end_ < bytes) {
    const size_t got = source_(std::span(buffer_).subspan(end_));
    if (got == 0) return false;
    end_ += got;
  }
  return true;
}

std::optional<std::string_view> FrameReader::next() {
  Length length = 0;
  if (!fill(sizeof(length))) return std::nullopt;
  std::memcpy(&length, buffer_.data() + start_, sizeof(length));
  if (length > kMaxFrameBytes) throw Error("a message between the server and a worker claims {} bytes", length);
  start_ += sizeof(length);
  if (!fill(length)) return std::nullopt;
  return std::string_view(buffer_).substr(std::exchange(start_, start_ + length), length);
}

}  // namespace ferrule::workers
