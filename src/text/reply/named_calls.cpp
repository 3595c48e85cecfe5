#include "text/reply/call_reader.h"
#include "text/reply/loose_json.h"

namespace ferrule::text {
namespace {

// Reads the formats in which markers frame a call's name, and its arguments follow as JSON: Mistral's and DeepSeek's.
class NamedCallReader final : public CallReader {
 public:
  explicit NamedCallReader(const Markup& markup) : markup_(markup) {}

  std::string_view first_characters() const override { return markup_.name_open.substr(0, 1); }

  Match begin(Reply& reply, bool /*leads*/) override {
    const Probe here = reply.probe();
    const Probe start = markup_.block_open.empty() ? here : here.literal(markup_.block_open).blank().otherwise(here);
    std::string_view name;
    std::string_view id;
    const Probe named = start.literal(markup_.name_open).blank().word("<[{\"` \r\n", name);
    const Probe identified = named.literal("[CALL_ID]").word("[{", id).otherwise(named);
    const Probe arguments = identified.tag(without_outer_blank(markup_.name_close)).otherwise(identified).blank();
    const Match match = arguments.literal("{").match();
    if (match != Match::Yes) return match;
    reply.at = arguments.at();
    reply.emit(ReplyPiece::Kind::CallName, name);
    reply.in_arguments = true;
    json_ = {};
    return match;
  }

  Outcome read(Reply& reply) override {
    if (reply.in_arguments) {
      std::string piece;
      reply.in_arguments = !json_.copy_object(reply, piece);
      reply.emit(ReplyPiece::Kind::CallArguments, piece);
      if (reply.in_arguments) return reply.ended ? Outcome::Done : Outcome::NeedsText;
    }
    const std::string_view close = without_outer_blank(markup_.call_close);
    const size_t fence = close.starts_with("```") ? 3 : 0;
    Probe after = reply.probe();
    for (const std::string_view closer : {close.substr(0, fence), close.substr(fence), markup_.block_close}) {
      if (!closer.empty()) after = after.tag(closer).otherwise(after);
    }
    if (after.match() == Match::Undecided) return Outcome::NeedsText;
    reply.at = after.at();
    return Outcome::Done;
  }

 private:
  const Markup& markup_;
  LooseJson json_;
};

}  // namespace

std::unique_ptr<CallReader> make_named_call_reader(const Markup& markup) {
  return std::make_unique<NamedCallReader>(markup);
}

}  // namespace ferrule::text
