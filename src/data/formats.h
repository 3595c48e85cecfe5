#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// What a file's name says about its contents.
namespace ferrule::data {

enum class Format : uint8_t { Json, Table, Parquet, Arrow, Workbook, Text, Archive, Unreadable, Unknown };

// By the extension, which may come before one such as .gz. A sheet, as in "book.xlsx/Sheet2", is a Workbook too.
Format format_of(const std::filesystem::path& path);
// Throws InputError for a format that we know and do not read.
void check_readable(const std::filesystem::path& path);

// "a.json" for "a.json.gz".
std::filesystem::path without_compression(const std::filesystem::path& path);
// "a" for "a.json.gz". An unknown extension stays.
std::filesystem::path without_extensions(const std::filesystem::path& path);

// The archive or workbook that a path leads into, or else the path itself.
std::filesystem::path container_of(const std::filesystem::path& path);
// The files of an archive, or the visible sheets of a workbook that has several. Empty for any other file.
std::vector<std::string> members_of(const std::filesystem::path& file);

}  // namespace ferrule::data
