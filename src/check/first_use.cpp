#include "check/first_use.h"

#include <chrono>
#include <optional>
#include <thread>

#include "check/agreement.h"
#include "core/file_changes.h"
#include "core/files.h"
#include "core/log.h"
#include "core/os_system.h"
#include "core/progress.h"
#include "core/stopwatch.h"

namespace ferrule::check {
namespace {

namespace fs = std::filesystem;

// After this long the lock's holder is taken to be suspended.
constexpr double kPatienceSeconds = 120;

// A file with a line for what was checked, and a line with the families that disagree.
class Verdict {
 public:
  explicit Verdict(const DeviceInfo& device)
      : subject_(format_text("{}: {}; {}; files {} and {}\n", device.name, device.description, os::system_version(),
                             os::stamp_of(os::program_path()),
                             os::stamp_of(os::own_file(format_text("libferrule_{}.so", device.backend()))))),
        path_(os::cache_folder() / "checks" / format_text("{:016x}", random_key(0, subject_))) {}

  std::optional<std::string> read() const {
    try {
      const std::string text = read_regular_file(path_, size_t{1} << 16);
      if (text.size() <= subject_.size() || !text.starts_with(subject_) || !text.ends_with('\n')) return std::nullopt;
      return text.substr(subject_.size(), text.size() - subject_.size() - 1);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  // Empty where the folder cannot be written, which write() then reports.
  std::optional<os::File> lock() const {
    std::optional<os::File> file;
    try {
      create_folder(path_.parent_path());
      file.emplace(path_.parent_path() / ".lock", os::File::Mode::Append);
    } catch (const Error&) {
      return std::nullopt;
    }
    for (const Stopwatch watch; !file->try_lock() && watch.seconds() < kPatienceSeconds;) {
      if (os::stop_requested()) throw Interrupted("stopped while another process checked the GPU");
      note_progress();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    return file;
  }

  void write(const std::string& families) const {
    try {
      write_file(path_, subject_ + families + '\n');
    } catch (const std::runtime_error& error) {
      notice("The check's result is not kept, so it will run again: {}", error.what());
    }
  }

 private:
  std::string subject_;
  fs::path path_;
};

std::string disagreeing_families(Device& device) {
  const Verdict verdict(device.info());
  if (const auto known = verdict.read()) return *known;
  const std::optional<os::File> lock = verdict.lock();
  if (const auto known = verdict.read()) return *known;
  notice("Checking the kernels of {} against the CPU's, once for this build", device.info().name);
  std::string families = disagreeing(compare_all(device, Form::Short));
  verdict.write(families);
  return families;
}

}  // namespace

void require_agreement(Device& device) {
  const std::string families = disagreeing_families(device);
  if (families.empty()) return;
  throw InputError(
      "{} disagrees with the CPU in its kernels for {}. Use --device cpu, and please report what "
      "`ferrule info --check` prints, which also checks it again",
      device.info().name, families);
}

void record_verdict(const DeviceInfo& device, const std::string& families) {
  const Verdict verdict(device);
  const std::optional<os::File> lock = verdict.lock();
  verdict.write(families);
}

}  // namespace ferrule::check
