#include "data/formats/decoder.h"

#include <unicode/ucnv.h>
#include <unicode/ustring.h>

#include <utility>

#include "core/error.h"

namespace ferrule::data {

Decoder::Decoder(const std::string& name, ReadBytes read, const std::string& encoding)
    : read_(std::move(read)), start_(4, '\0'), encoding_(encoding) {
  const auto open = [&] {
    UErrorCode status = U_ZERO_ERROR;
    UConverter* converter = ucnv_open(encoding_.c_str(), &status);
    if (U_FAILURE(status))
      throw InputError("--encoding {} is not known; give a name such as cp1252, shift_jis or utf-16le", encoding_);
    converter_.reset(converter, ucnv_close);
    ucnv_setToUCallBack(converter, UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
    return ucnv_getType(converter);
  };
  UConverterType type = encoding_.empty() ? UCNV_UTF8 : open();
  start_.resize(read_fully(read_, start_));
  UErrorCode status = U_ZERO_ERROR;
  int32_t mark_bytes = 0;
  const char* marked =
      ucnv_detectUnicodeSignature(start_.data(), static_cast<int32_t>(start_.size()), &mark_bytes, &status);
  // UTF-7's mark is also ordinary text.
  if (marked != nullptr && !start_.starts_with('+')) {
    encoding_ = marked;
    type = open();
    start_.erase(0, mark_bytes);
  } else if (type == UCNV_UTF16 || type == UCNV_UTF32) {
    throw InputError("{0} has no byte order mark; give --encoding {1}le or {1}be", name,
                     type == UCNV_UTF16 ? "utf-16" : "utf-32");
  } else if (encoding_.empty() && start_.find('\0') != std::string::npos) {
    throw InputError("{} starts with zero bytes, so it is not UTF-8 text; name its encoding, as in --encoding utf-16le",
                     name);
  }
  if (type == UCNV_UTF8) converter_.reset();
}

std::optional<std::string> Decoder::next() {
  constexpr size_t kBlockBytes = size_t{1} << 16;
  if (ended_ || failed_) return std::nullopt;
  std::string bytes = std::exchange(start_, "");
  const size_t held = bytes.size();
  bytes.resize(kBlockBytes);
  bytes.resize(held + read_(std::span(bytes).subspan(held)));
  ended_ = bytes.size() == held;
  if (!converter_) return bytes;

  // Room for the most that any encoding makes of a byte, and for what the last piece left unfinished.
  std::u16string wide(4 * bytes.size() + 64, u'\0');
  char16_t* written = wide.data();
  const char* source = bytes.data();
  UErrorCode status = U_ZERO_ERROR;
  ucnv_toUnicode(converter_.get(), &written, wide.data() + wide.size(), &source, source + bytes.size(), nullptr,
                 static_cast<UBool>(ended_), &status);
  failed_ = U_FAILURE(status);
  const auto units = static_cast<int32_t>(written - wide.data());
  bytes.resize(3 * static_cast<size_t>(units) + 1);
  int32_t length = 0;
  status = U_ZERO_ERROR;
  u_strToUTF8(bytes.data(), static_cast<int32_t>(bytes.size()), &length, wide.data(), units, &status);
  failed_ = failed_ || U_FAILURE(status);
  bytes.resize(length);
  return bytes;
}

}  // namespace ferrule::data
