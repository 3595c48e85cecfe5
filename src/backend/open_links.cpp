#include "backend/comm.h"
#include "backend/gpu_link.h"
#include "core/error.h"
#include "core/os.h"

namespace ferrule {
namespace {

struct Module {
  const char* file;
  const char* need;
};
constexpr Module kMpi = {"libferrule_mpi.so", "several ranks need MPI"};
constexpr Module kNccl = {"libferrule_nccl.so", "a link between GPUs needs NCCL"};

template <class Function>
Function* from_module(const Module& module, const char* symbol) {
  const auto path = os::own_file(module.file);
  if (!std::filesystem::exists(path))
    throw InputError("{}, and this build lacks {}; ./run build makes it", module.need, path.string());
  try {
    return reinterpret_cast<Function*>(os::load_symbol(path, symbol));
  } catch (const Error& error) {
    throw InputError("{}, which does not load: {}", module.need, error.what());
  }
}

}  // namespace

std::unique_ptr<Comm> open_comm() { return std::unique_ptr<Comm>(from_module<OpenComm>(kMpi, kOpenCommSymbol)()); }

std::string comm_library() {
  std::string name;
  from_module<NameCommLibrary>(kMpi, kCommLibrarySymbol)(name);
  return name;
}

const GpuLinkLibrary& gpu_link_library() { return *from_module<GetGpuLinkLibrary>(kNccl, kGpuLinkSymbol)(); }

}  // namespace ferrule
