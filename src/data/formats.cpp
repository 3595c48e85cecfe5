#include "data/formats.h"

#include <map>
#include <set>

#include "core/error.h"
#include "data/columns.h"
#include "data/formats/unpack.h"
#include "data/formats/xlsx.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

Format format_of_extension(const fs::path& path) {
  using enum Format;
  static const std::map<std::string, Format> formats = {
      {".jsonl", Json},        {".ndjson", Json},     {".json", Json},      {".csv", Table},       {".tsv", Table},
      {".tab", Table},         {".parquet", Parquet}, {".arrow", Arrow},    {".feather", Arrow},   {".xlsx", Workbook},
      {".xlsm", Workbook},     {".txt", Text},        {".md", Text},        {".zip", Archive},     {".7z", Archive},
      {".tar", Archive},       {".tgz", Archive},     {".xls", Unreadable}, {".xlsb", Unreadable}, {".ods", Unreadable},
      {".numbers", Unreadable}};
  const auto found = formats.find(folded(path.extension().string()));
  return found != formats.end() ? found->second : Unknown;
}

}  // namespace

fs::path without_compression(const fs::path& path) {
  static const std::set<std::string> extensions = {".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4"};
  return extensions.contains(folded(path.extension().string())) ? fs::path(path).replace_extension() : path;
}

fs::path without_extensions(const fs::path& path) {
  fs::path plain = without_compression(path);
  if (format_of_extension(plain) != Format::Unknown) plain.replace_extension();
  return plain;
}

Format format_of(const fs::path& path) {
  if (format_of_extension(path.parent_path()) == Format::Workbook) return Format::Workbook;
  const fs::path plain = without_compression(path);
  return plain != path && !plain.has_extension() ? Format::Json : format_of_extension(plain);
}

void check_readable(const fs::path& path) {
  if (format_of(path) != Format::Unreadable) return;
  throw InputError("{}: {} files are not supported; save it as .xlsx or as CSV", path.string(),
                   without_compression(path).extension().string());
}

fs::path container_of(const fs::path& path) {
  std::error_code absent;
  for (fs::path above = path.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    const Format format = format_of(above);
    if ((format == Format::Archive || format == Format::Workbook) && fs::is_regular_file(above, absent)) return above;
  }
  return path;
}

std::vector<std::string> members_of(const fs::path& file) {
  std::vector<std::string> names;
  if (format_of(file) == Format::Archive) {
    Archive archive(file);
    while (auto name = archive.next_file()) names.push_back(*std::move(name));
    if (names.empty()) throw InputError("{} holds no files", file.string());
  } else if (format_of_extension(file) == Format::Workbook) {
    const Xlsx workbook(file);
    for (const Xlsx::Sheet& sheet : workbook.sheets()) {
      if (!sheet.is_hidden) names.push_back(sheet.name);
    }
    if (names.size() == 1) names.clear();
  }
  return names;
}

}  // namespace ferrule::data
