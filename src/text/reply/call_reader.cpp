#include "text/reply/call_reader.h"

namespace ferrule::text {

void Reply::emit(ReplyPiece::Kind kind, std::string_view piece) {
  if (piece.empty()) return;
  if (kind == ReplyPiece::Kind::CallName || pieces.empty() || pieces.back().kind != kind) pieces.push_back({kind, ""});
  pieces.back().text += piece;
}

}  // namespace ferrule::text
