#include "core/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#ifndef __APPLE__
#include <malloc.h>
#include <sched.h>
#endif

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <set>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/os_cgroups.h"
#include "core/os_proc.h"
#include "core/parallel.h"
#include "core/private_memory.h"
#include "core/progress.h"
#include "core/stop_deferral.h"
#include "core/stop_scope.h"

namespace ferrule::os {
namespace {

namespace fs = std::filesystem;

std::atomic<bool> stop_flag = false;

std::string last_error() { return std::generic_category().message(errno); }

template <class Call>
auto retried(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
  const int writing = O_WRONLY | O_CREAT | (mode == Mode::Append ? O_APPEND : O_TRUNC);
  descriptor_ = retried([&] {
    const int descriptor = open(path_.c_str(), O_CLOEXEC | (mode == Mode::Read ? O_RDONLY : writing), 0666);
    // A named pipe may never get a writer.
    if (descriptor < 0 && errno == EINTR && mode == Mode::Read && stop_requested())
      throw Interrupted("stopped while opening {}", path_.string());
    return descriptor;
  });
  // A program that uses the library may have closed its standard streams, and notices must not end up in this file.
  if (descriptor_ >= 0 && descriptor_ <= STDERR_FILENO)
    close(std::exchange(descriptor_, fcntl(descriptor_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)));
  if (descriptor_ >= 0) return;
  const std::string reason = last_error();
  if (mode == Mode::Read) throw InputError("cannot open {}: {}", path_.string(), reason);
  throw Error("cannot write {}: {}", path_.string(), reason);
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

uint64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) throw Error("cannot read {}: {}", path_.string(), last_error());
  return static_cast<uint64_t>(status.st_size);
}

std::string File::stamp() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) throw Error("cannot read {}: {}", path_.string(), last_error());
  // Unlike the time of modification, that of the last change cannot be set back.
#ifdef __APPLE__
  const timespec changed = status.st_ctimespec;
#else
  const timespec changed = status.st_ctim;
#endif
  return format_text("{} {} {}.{}", status.st_ino, status.st_size, changed.tv_sec, changed.tv_nsec);
}

void File::read_ahead(uint64_t offset, uint64_t bytes) const {
#ifdef __APPLE__
  radvisory range{static_cast<off_t>(offset), static_cast<int>(std::min<uint64_t>(bytes, INT_MAX))};
  fcntl(descriptor_, F_RDADVISE, &range);
#else
  posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
#endif
}

void File::read_at(uint64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const size_t wanted = std::min(target.size(), size_t{1} << 30);
    const auto got = retried([&] { return pread(descriptor_, target.data(), wanted, static_cast<off_t>(offset)); });
    if (got < 0) throw InputError("cannot read {}: {}", path_.string(), last_error());
    if (got == 0) throw InputError("{} is cut short: it ends at byte {}", path_.string(), offset);
    offset += static_cast<uint64_t>(got);
    target = target.subspan(static_cast<size_t>(got));
  }
}

size_t File::read_some(std::span<std::byte> target) {
  for (;;) {
    const ssize_t got = read(descriptor_, target.data(), target.size());
    if (got >= 0) return static_cast<size_t>(got);
    if (errno != EINTR) throw InputError("cannot read {}: {}", path_.string(), last_error());
    // A pipe or a terminal may stay silent for ever.
    if (stop_requested()) throw Interrupted("stopped while reading {}", path_.string());
  }
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto done =
        retried([&] { return ::write(descriptor_, bytes.data(), std::min(bytes.size(), size_t{1} << 30)); });
    if (done < 0) throw Error("cannot write {}: {}", path_.string(), last_error());
    bytes = bytes.subspan(static_cast<size_t>(done));
    note_progress();
  }
}

void File::sync() {
#ifdef __APPLE__
  // There fsync leaves the data in the drive's cache. Not every file system has this stronger call.
  if (retried([&] { return fcntl(descriptor_, F_FULLFSYNC); }) == 0) return;
#endif
  // Some file systems cannot sync a folder, and say EINVAL.
  if (retried([&] { return fsync(descriptor_); }) != 0 && errno != EINVAL) {
    throw Error("cannot write {}: {}", path_.string(), last_error());
  }
}

bool File::try_lock() {
  // On a file system without locks the work goes on unguarded.
  return retried([&] { return flock(descriptor_, LOCK_EX | LOCK_NB); }) == 0 || errno != EWOULDBLOCK;
}

void sync_folder(const fs::path& folder) { File(folder.empty() ? "." : folder, File::Mode::Read).sync(); }

std::span<std::byte> reserve_pages(size_t bytes, bool filled_next) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return {};
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, MADV_HUGEPAGE);
#endif
  // Zeroing pages takes about as long as reading a model, so all cores share it.
  constexpr size_t kTaskBytes = size_t{32} << 20;
  const size_t page = page_size();
  const auto touch = [&](size_t task) {
    const size_t end = std::min(bytes, (task + 1) * kTaskBytes);
    for (size_t offset = task * kTaskBytes; offset < end; offset += page)
      static_cast<volatile char*>(address)[offset] = 0;
  };
  if (!filled_next) parallel_tasks(bytes / kTaskBytes + 1, bytes > kTaskBytes ? usable_cores() : 1, touch);
  return {static_cast<std::byte*>(address), bytes};
}

void release_pages(std::span<std::byte> pages) {
  if (!pages.empty()) munmap(pages.data(), pages.size());
}

size_t total_memory() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size(); }

#ifndef __APPLE__  // os_macos.cpp has their counterparts

void trim_heap() { malloc_trim(0); }

size_t available_memory() {
  size_t available = std::min(number_of("/proc/meminfo", "MemAvailable:") * 1024, cgroup_available_memory());
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    const size_t used = number_of("/proc/self/status", "VmSize:") * 1024;
    available = std::min<size_t>(available, limit.rlim_cur - std::min<size_t>(limit.rlim_cur, used));
  }
  return available;
}

size_t resident_memory() { return number_of("/proc/self/status", "VmRSS:") * 1024; }

size_t private_memory() {
  const size_t resident = resident_memory();
  return resident - std::min<size_t>(resident, number_of("/proc/self/status", "RssFile:") * 1024);
}

size_t peak_resident_memory() { return std::max(resident_memory(), number_of("/proc/self/status", "VmHWM:") * 1024); }

int usable_cores() {
  std::set<std::string> cores;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings = field_of(format_text("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    cores.insert(siblings.empty() ? std::to_string(cpu) : siblings);
  }
  return static_cast<int>(std::min(cores.size(), cgroup_cores()));
}

std::string processor_name() {
  const std::string name = field_of("/proc/cpuinfo", "model name\t: ");
  return name.empty() ? "unnamed processor" : name;
}

fs::path program_path() { return fs::read_symlink("/proc/self/exe"); }

#endif

int process_id() { return getpid(); }

fs::path own_file(std::string_view name) {
  Dl_info own{};
  const bool in_library = dladdr(&stop_flag, &own) != 0 && own.dli_fname != nullptr &&
                          fs::path(own.dli_fname).filename().string().starts_with("libferrule");
  return (in_library ? fs::weakly_canonical(own.dli_fname) : program_path()).parent_path().parent_path() / "lib" / name;
}

void* load_symbol(const fs::path& library, const char* symbol) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* address = handle != nullptr ? dlsym(handle, symbol) : nullptr;
  if (address == nullptr) throw Error("{}", dlerror());
  return address;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool is_terminal(Console console) { return isatty(static_cast<int>(console)) != 0; }

int terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void catch_stop_signals() {
  struct sigaction action{};
  action.sa_handler = [](int) { stop_flag = true; };
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup starts a program with SIGHUP ignored, and means it.
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (signal != SIGHUP || before.sa_handler != SIG_IGN) sigaction(signal, &action, nullptr);
  }
}

bool stop_requested() { return !StopDeferral::active() && (stop_flag || StopScope::requested()); }
void clear_stop_request() { stop_flag = false; }

void ignore_write_signals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

}  // namespace ferrule::os
