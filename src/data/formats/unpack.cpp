#include "data/formats/unpack.h"

#include <archive.h>
#include <archive_entry.h>
#include <zlib.h>

#include <clocale>
#include <exception>
#include <utility>
#include <vector>
#ifdef __APPLE__
#include <xlocale.h>
#endif

#include "core/error.h"
#include "core/os.h"
#include "data/columns.h"
#include "data/formats.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = size_t{1} << 16;

// libarchive turns names into the thread's locale, and loses those that it cannot spell.
class Utf8Locale {
 public:
  Utf8Locale() : before_(uselocale(utf8())) {}
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;
  ~Utf8Locale() { uselocale(before_); }

 private:
  static locale_t utf8() {
#ifdef __APPLE__
    static const auto locale = newlocale(LC_CTYPE_MASK, "UTF-8", nullptr);
#else
    static const auto locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
#endif
    return locale;
  }

  locale_t before_;
};

InputError damaged(const std::string& name, std::string_view reason) {
  return InputError("{} cannot be unpacked: {}. If it is cut or damaged, copy or download it again", name, reason);
}

// libarchive does not compare gzip's checksum, and zlib does.
ReadBytes open_gzip(const fs::path& path) {
  const std::shared_ptr<gzFile_s> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) throw InputError("cannot open {}: {}", path.string(), std::generic_category().message(errno));
  return [file, name = path.string()](std::span<char> target) {
    const int count = gzread(file.get(), target.data(), static_cast<unsigned>(std::min(target.size(), kBlockBytes)));
    int status = Z_OK;
    const std::string_view reason = gzerror(file.get(), &status);  // starts with the path
    if (status != Z_OK) throw damaged(name, reason.substr(reason.starts_with(name + ": ") ? name.size() + 2 : 0));
    return static_cast<size_t>(count);
  };
}

}  // namespace

// One reader of libarchive's.
class Unpacker {
 public:
  explicit Unpacker(std::string name) : name_(std::move(name)), handle_(archive_read_new(), archive_read_free) {
    if (!handle_) throw std::bad_alloc();
  }

  archive* handle() { return handle_.get(); }

  void open(ReadBytes source) {
    source_ = std::move(source);
    block_.resize(kBlockBytes);
    check(archive_read_open(handle(), this, nullptr, pull, nullptr));
  }

  // Null at the end.
  archive_entry* next() {
    const Utf8Locale locale;
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(handle(), &entry);
    if (status != ARCHIVE_EOF) return check(status), entry;
    // A checksum comes after the last file.
    while (source_ && source_(block_) > 0) check(ARCHIVE_OK);
    return nullptr;
  }

  size_t read(std::span<char> target) {
    const la_ssize_t count = archive_read_data(handle(), target.data(), target.size());
    check(count);
    return static_cast<size_t>(count);
  }

  void check(la_ssize_t status) {
    if (failure_) std::rethrow_exception(failure_);
    if (os::stop_requested()) throw Interrupted("stopped while reading {}", name_);
    if (status >= ARCHIVE_OK) return;
    const char* reason = archive_error_string(handle());
    throw damaged(name_, reason != nullptr ? trimmed(reason) : "it ends too early");
  }

 private:
  // No exception may pass through C.
  static la_ssize_t pull(archive* /*handle*/, void* self, const void** block) {
    Unpacker& own = *static_cast<Unpacker*>(self);
    try {
      *block = own.block_.data();
      return static_cast<la_ssize_t>(own.source_(own.block_));
    } catch (...) {
      own.failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  std::string name_;
  ReadBytes source_;
  std::vector<char> block_;
  std::exception_ptr failure_;
  std::unique_ptr<archive, decltype(&archive_read_free)> handle_;
};

size_t read_fully(const ReadBytes& read, std::span<char> target) {
  size_t filled = 0;
  for (size_t count = 1; count > 0 && filled < target.size(); filled += count) count = read(target.subspan(filled));
  return filled;
}

ReadBytes decompressed(const std::string& name, ReadBytes read) {
  const auto unpacker = std::make_shared<Unpacker>(name);
  // Not all filters, since some take text for theirs and others start programs.
  for (const auto support :
       {archive_read_support_filter_gzip, archive_read_support_filter_zstd, archive_read_support_filter_xz,
        archive_read_support_filter_bzip2, archive_read_support_filter_lz4, archive_read_support_format_raw,
        archive_read_support_format_empty})
    unpacker->check(support(unpacker->handle()));
  unpacker->open(std::move(read));
  if (unpacker->next() == nullptr) return [](std::span<char>) { return size_t{0}; };
  return [unpacker](std::span<char> target) { return unpacker->read(target); };
}

ReadBytes open_decompressed(const fs::path& path) {
  if (const std::string extension = folded(path.extension().string()); extension == ".gz" || extension == ".tgz")
    return decompressed(path.string(), open_gzip(path));
  const auto file = std::make_shared<os::File>(path, os::File::Mode::Read);
  return decompressed(path.string(),
                      [file](std::span<char> target) { return file->read_some(std::as_writable_bytes(target)); });
}

Archive::Archive(const fs::path& path) : unpacker_(std::make_shared<Unpacker>(path.string())) {
  if (fs::exists(path) && !fs::is_regular_file(path))
    throw InputError("{} is not a regular file, which an archive or a workbook must be", path.string());
  const os::File readable(path, os::File::Mode::Read);
  const Utf8Locale locale;
  archive* handle = unpacker_->handle();
  if (const std::string extension = folded(without_compression(path).extension().string());
      extension == ".tar" || extension == ".tgz") {
    unpacker_->check(archive_read_support_format_tar(handle));
    unpacker_->open(open_decompressed(path));
    return;
  }
  // The list at a zip's end shows that it is whole.
  unpacker_->check(archive_read_support_format_zip_seekable(handle));
  unpacker_->check(archive_read_support_format_7zip(handle));
  unpacker_->check(archive_read_open_filename(handle, path.c_str(), kBlockBytes));
}

std::optional<std::string> Archive::next_file() {
  while (archive_entry* entry = unpacker_->next()) {
    if (archive_entry_filetype(entry) != AE_IFREG) continue;
    const Utf8Locale locale;
    const char* name = archive_entry_pathname(entry);
    if (name == nullptr) unpacker_->check(ARCHIVE_FATAL);
    return fs::path(name).lexically_normal().relative_path().string();
  }
  return std::nullopt;
}

ReadBytes Archive::contents() const {
  return [unpacker = unpacker_](std::span<char> target) { return unpacker->read(target); };
}

}  // namespace ferrule::data
