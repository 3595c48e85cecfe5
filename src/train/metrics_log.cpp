#include "train/metrics_log.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/os.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostWaitingBytes = 1 << 20;

}  // namespace

bool MetricsLog::is_log(const fs::path& file) {
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) return false;
  std::string start(64, '\0');
  start.resize(os::File(file, os::File::Mode::Read).read_some(std::as_writable_bytes(std::span(start))));
  const auto has = [&](const char* key) { return start.find(key) != std::string::npos; };
  return start.empty() ||
         (start.starts_with(R"({"step":)") && (has(R"("loss":)") || has(R"("eval_)") || has("rollbacks")));
}

void MetricsLog::keep(uint64_t bytes) {
  std::error_code missing;
  const uint64_t size = fs::file_size(path_, missing);
  bytes_ = missing ? 0 : std::min(bytes, size);
  waiting_.clear();
  flush(false);
}

void MetricsLog::add(const Json& line) {
  if (waiting_.size() < kMostWaitingBytes) {
    waiting_ += json_text(line) + '\n';
  } else {
    has_gaps_ = true;
  }
  flush(false);
}

uint64_t MetricsLog::sync() {
  flush(true);
  return bytes_;
}

void MetricsLog::flush(bool durably) {
  try {
    os::File file(path_, os::File::Mode::Append);
    if (file.size() > bytes_) fs::resize_file(path_, bytes_);
    bytes_ = file.size();
    file.write(waiting_);
    bytes_ += waiting_.size();
    waiting_.clear();
    if (durably) file.sync();
  } catch (const std::runtime_error& error) {
    std::error_code ignored;
    fs::resize_file(path_, bytes_, ignored);  // no half line stays
    if (!std::exchange(has_failed_, true)) notice("The metrics are held back, and the run goes on: {}", error.what());
  }
}

}  // namespace ferrule
