#include "backend/open_device.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"
#include "core/log.h"
#include "core/os.h"
#include "core/progress.h"
#include "cuda_left_out.h"
#include "mlx_left_out.h"

namespace ferrule {
namespace {

struct Backend {
  std::string_view name;
  std::string_view title;
  std::string_view why_left_out;  // of this build, in CMake's words; empty if it is built
  bool shares_memory = false;     // with the host: it has one device, and opens as an OpenSharedMemoryAccelerator
  bool is_for_macs = false;
};

constexpr std::array kBackends = {Backend{"cuda", "CUDA", FERRULE_CUDA_LEFT_OUT},
                                  Backend{"mlx", "MLX", FERRULE_MLX_LEFT_OUT, true, true}};

#ifdef __APPLE__
constexpr bool kIsMac = true;
#else
constexpr bool kIsMac = false;
#endif

struct Request {
  int threads;
  FirstUseCheck check;
  bool needs_gpu = false;
};

struct Accelerator {
  const Backend* backend;
  int index;
};

std::optional<int> parse_index(std::string_view digits) {
  int index = -1;
  const char* last = digits.data() + digits.size();
  if (std::from_chars(digits.data(), digits.data() + digits.size(), index).ptr != last || index < 0)
    return std::nullopt;
  return index;
}

std::optional<Accelerator> parse_accelerator(std::string_view name) {
  if (const auto index = parse_index(name)) return Accelerator{&kBackends.front(), *index};
  const size_t colon = name.find(':');
  const Backend* backend = std::ranges::find(kBackends, name.substr(0, colon), &Backend::name);
  const auto index = colon == std::string_view::npos ? 0 : parse_index(name.substr(colon + 1));
  if (backend == kBackends.end() || !index) return std::nullopt;
  return Accelerator{backend, *index};
}

void* load_opener(const Backend& backend) {
  const auto module = os::own_file(format_text("libferrule_{}.so", backend.name));
  if (!std::filesystem::exists(module)) {
    throw InputError("this build has no {} support: {}", backend.title,
                     backend.why_left_out.empty() ? module.string() + " is missing" : backend.why_left_out);
  }
  try {
    return os::load_symbol(module, format_text("ferrule_open_{}_device", backend.name).c_str());
  } catch (const Error& error) {
    throw InputError("the {} module does not load: {}", backend.title, error.what());
  }
}

std::unique_ptr<Device> open_accelerator(const Backend& backend, int index, const Request& request) {
  void* open = load_opener(backend);
  if (!backend.shares_memory) return std::unique_ptr<Device>(reinterpret_cast<OpenAccelerator*>(open)(index));
  AcceleratorHost host{open_cpu_device(request.threads), note_progress, request.needs_gpu};
  std::unique_ptr<Device> device(reinterpret_cast<OpenSharedMemoryAccelerator*>(open)(index, host));
  // The variable lets tests reach the check without a Mac.
  const bool is_unproven = device->info().accelerator || os::environment("FERRULE_MLX_CHECK_FIRST") == "1";
  if (request.check != nullptr && backend.is_for_macs && is_unproven) request.check(*device);
  return device;
}

std::unique_ptr<Device> open_first_working(int threads, FirstUseCheck check) {
  std::string reasons;
  for (const Backend& backend : kBackends) {
    // Why another system's GPUs are absent is no news.
    if (backend.is_for_macs != kIsMac) continue;
    try {
      auto device = open_accelerator(backend, 0, {threads, check, /*needs_gpu=*/true});
      notice("Using {}, the first GPU: {}", device->info().name, device->info().description);
      return device;
    } catch (const InputError& error) {
      reasons += format_text("{}{}", reasons.empty() ? "" : ", and ", error.what());
    }
  }
  notice("Using the CPU, since {}", reasons);
  return open_cpu_device(threads);
}

}  // namespace

std::unique_ptr<Device> open_device(std::string_view name, int threads, FirstUseCheck check) {
  if (threads == 0) threads = os::usable_cores();
  if (name == "cpu") return open_cpu_device(threads);
  if (name == "auto") return open_first_working(threads, check);
  if (const auto named = parse_accelerator(name))
    return open_accelerator(*named->backend, named->index, {threads, check});
  throw InputError("unknown device '{}'; use auto, {}", name, known_device_names());
}

std::vector<std::string> accelerator_backends() {
  std::vector<std::string> names;
  names.reserve(kBackends.size());
  for (const Backend& backend : kBackends) names.emplace_back(backend.name);
  return names;
}

std::string device_name(std::string_view backend, int64_t index) { return format_text("{}:{}", backend, index); }

std::optional<std::string> full_device_name(std::string_view name) {
  if (name == "cpu") return std::string(name);
  if (const auto named = parse_accelerator(name)) return device_name(named->backend->name, named->index);
  return std::nullopt;
}

std::string known_device_names() {
  std::string single = "cpu";
  std::string numbered;
  for (const Backend& backend : kBackends) {
    if (backend.shares_memory) {
      single += format_text(", {}", backend.name);
    } else {
      numbered += format_text(", {0}, {0}:N", backend.name);
    }
  }
  std::string names = single + numbered;
  return names.replace(names.rfind(','), 1, " or");
}

}  // namespace ferrule
