#ifdef __APPLE__

#include "core/os_macos.h"

#include <dlfcn.h>
#include <libproc.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <pthread.h>
#include <sys/event.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <system_error>

#include "core/error.h"
#include "core/os.h"
#include "core/private_memory.h"

namespace ferrule::os {
namespace {

int sysctl_number(const char* name) {
  int number = 0;
  size_t size = sizeof(number);
  sysctlbyname(name, &number, &size, nullptr, 0);
  return number;
}

task_vm_info_data_t task_memory() {
  task_vm_info_data_t info{};
  mach_msg_type_number_t count = TASK_VM_INFO_COUNT;
  task_info(mach_task_self(), TASK_VM_INFO, reinterpret_cast<task_info_t>(&info), &count);
  return info;
}

// False if the process has ended already.
bool watch_exit(int queue, pid_t pid) {
  struct kevent change{};
  EV_SET(&change, pid, EVFILT_PROC, EV_ADD, NOTE_EXIT, 0, nullptr);
  return kevent(queue, &change, 1, nullptr, 0, nullptr) == 0 || errno != ESRCH;
}

// It runs in a fork, so it makes only system calls.
void kill_when_orphaned(pid_t ward, pid_t parent) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_IGN);
  // The ends of pipes and sockets must close when the ward closes them.
  for (int descriptor = getdtablesize() - 1; descriptor >= 0; --descriptor) close(descriptor);
  const int queue = kqueue();
  if (queue < 0 || !watch_exit(queue, ward)) return;
  if (watch_exit(queue, parent)) {
    struct kevent ended{};
    while (kevent(queue, nullptr, 0, &ended, 1, nullptr) < 0 && errno == EINTR) continue;
    if (ended.ident != static_cast<uintptr_t>(parent)) return;
  }
  if (getppid() == ward) kill(ward, SIGKILL);
}

}  // namespace

std::string sysctl_text(const char* name) {
  std::array<char, 256> text{};
  size_t size = text.size() - 1;
  sysctlbyname(name, text.data(), &size, nullptr, 0);
  return text.data();
}

std::vector<int> children_of(std::span<const int> parents) {
  std::vector<int> children;
  // Without a buffer it gives a size that holds all processes.
  std::vector<int> found(std::max(0, proc_listpids(PROC_ALL_PIDS, 0, nullptr, 0)) / sizeof(int));
  for (const int parent : parents) {
    const int bytes = proc_listpids(PROC_PPID_ONLY, parent, found.data(), static_cast<int>(found.size() * sizeof(int)));
    children.insert(children.end(), found.data(), found.data() + std::max(0, bytes) / sizeof(int));
  }
  std::erase(children, 0);
  return children;
}

void start_parent_watchdog() {
  const pid_t own = getpid();
  const pid_t parent = getppid();
  const pid_t watchdog = fork();
  if (watchdog < 0) throw Error("cannot start a process: {}", std::generic_category().message(errno));
  if (watchdog > 0) return;
  kill_when_orphaned(own, parent);
  _exit(0);
}

void trim_heap() { malloc_zone_pressure_relief(nullptr, 0); }

// All but Activity Monitor's "Memory Used", so cached files count as free.
size_t available_memory() {
  static const host_t host = mach_host_self();
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count);
  const size_t programs = pages.internal_page_count - std::min(pages.internal_page_count, pages.purgeable_count);
  const size_t used = (programs + pages.wire_count + pages.compressor_page_count) * vm_kernel_page_size;
  return total_memory() - std::min(total_memory(), used);
}

// The physical footprint. Unlike the resident size it has Metal's buffers and compressed pages, and no shared code.
size_t resident_memory() { return task_memory().phys_footprint; }
size_t private_memory() { return resident_memory(); }

size_t peak_resident_memory() {
  const task_vm_info_data_t memory = task_memory();
  return std::max<size_t>(memory.phys_footprint, memory.ledger_phys_footprint_peak);
}

// The performance cores, since each kernel would wait for the efficiency cores' tasks.
int usable_cores() {
  const int fast = sysctl_number("hw.perflevel0.physicalcpu");
  return fast > 0 ? fast : std::max(1, sysctl_number("hw.physicalcpu"));
}

std::string processor_name() { return sysctl_text("machdep.cpu.brand_string"); }

std::filesystem::path program_path() {
  std::array<char, PATH_MAX> path{};
  uint32_t size = path.size();
  _NSGetExecutablePath(path.data(), &size);
  return std::filesystem::canonical(path.data());
}

}  // namespace ferrule::os

// A new thread's stack has 512 KiB on macOS, where the limits on the depth of templates, JSON and grammars count on
// the 8 MiB of Linux, and std::thread cannot ask for more. This binds only the calls in Ferrule's own binaries.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*),
                              void* argument) {
  static const auto create = reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  if (attributes != nullptr) return create(thread, attributes, start, argument);
  pthread_attr_t roomy;
  pthread_attr_init(&roomy);
  pthread_attr_setstacksize(&roomy, size_t{8} << 20);
  const int failure = create(thread, &roomy, start, argument);
  pthread_attr_destroy(&roomy);
  return failure;
}

#endif
