#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "data/formats/xml.h"

namespace ferrule::data {

struct RecordSink;

// Excel's workbooks: a zip of XML files, which libarchive and expat read. FreeXL 2.0 is no way round this: it takes the
// last run of rich text for the whole cell, a formula's text for 0 and most dates for numbers, all without an error.
class Xlsx {
 public:
  struct Sheet {
    std::string name;
    std::string part;  // its file in the zip
    bool is_hidden = false;
  };
  struct Row {
    size_t number = 0;
    std::vector<std::string> cells;        // as a person sees them
    std::map<size_t, std::string> faults;  // by column: why a cell has no value
    size_t bytes = 0;                      // the cells are not whole if that is more than a record may have
  };

  // Reads only the list of sheets. All InputErrors name the file.
  explicit Xlsx(std::filesystem::path path);

  const std::vector<Sheet>& sheets() const { return sheets_; }
  // Reads what the sheets share, which must come before any row. Throws MemoryError if their text does not fit.
  void load(const RecordSink& sink);
  // Streams the rows that hold anything, until `take` returns false. With `fills_merged`, a cell that is merged over
  // several rows counts in each.
  void for_each_row(const Sheet& sheet, const RecordSink& sink, bool fills_merged,
                    const std::function<bool(Row)>& take) const;

 private:
  struct Link {
    std::string type;  // the last word of it
    std::string part;
  };
  struct StoredCell;

  void parse(const std::string& part, const XmlHandlers& handlers) const;
  std::map<std::string, Link> links_of(const std::filesystem::path& part) const;
  void load_strings(const std::string& part, const RecordSink& sink);
  void load_formats(const std::string& part, const RecordSink& sink);
  std::map<std::pair<size_t, size_t>, size_t> merged_rows(const Sheet& sheet, const RecordSink& sink) const;
  std::string text_of(StoredCell cell) const;

  std::filesystem::path path_;
  std::map<std::string, Link> links_;
  std::vector<Sheet> sheets_;
  bool counts_from_1904_ = false;
  std::deque<std::string> strings_;
  std::map<size_t, std::string> codes_;  // of the number formats that the workbook defines
  std::vector<size_t> formats_;          // of each style
};

}  // namespace ferrule::data
