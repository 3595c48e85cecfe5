#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "text/reply/markup.h"
#include "text/reply/probe.h"

namespace ferrule::text {

// A reply as far as it has come, and the pieces that were made of it since they were last taken.
struct Reply {
  std::string text;
  bool ended = false;
  size_t at = 0;  // how far it has been read
  std::vector<ReplyPiece> pieces;
  bool in_arguments = false;

  Probe probe(size_t place) const { return {text, place, ended}; }
  Probe probe() const { return probe(at); }
  std::string_view between(size_t first, size_t last) const {
    return std::string_view(text).substr(first, last - first);
  }
  void emit(ReplyPiece::Kind kind, std::string_view piece);
};

// The schema of each tool's parameters, by its name.
using ToolSchemas = std::map<std::string_view, const Json*>;

// Reads the calls of one family of formats.
class CallReader {
 public:
  enum class Outcome : uint8_t {
    NeedsText,  // never once the reply has ended
    Done,       // all up to Reply::at has been turned into pieces
    NotACall,   // nothing has; the search goes on from Reply::at, which has advanced
  };

  virtual ~CallReader() = default;

  // The characters with which a call can start.
  virtual std::string_view first_characters() const = 0;
  // Whether one seems to start at Reply::at. `leads` if only blank space is between it and the start or another call.
  virtual Match begin(Reply& reply, bool leads) = 0;
  virtual Outcome read(Reply& reply) = 0;
};

// The arguments must outlive the reader.
std::unique_ptr<CallReader> make_json_call_reader(const Markup& markup, const ToolSchemas& tools);
std::unique_ptr<CallReader> make_literal_call_reader(const Markup& markup, const ToolSchemas& tools);
std::unique_ptr<CallReader> make_named_call_reader(const Markup& markup);
std::unique_ptr<CallReader> make_xml_call_reader(const Markup& markup, const ToolSchemas& tools);

}  // namespace ferrule::text
