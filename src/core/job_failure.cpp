#include "core/job_failure.h"

#include <new>

#include "core/error.h"
#include "core/printable.h"

namespace ferrule {

JobFailure JobFailure::of(const std::exception& error) {
  const std::string message = printable_message(error.what());
  if (const auto* memory = dynamic_cast<const MemoryError*>(&error))
    return {kDoesNotFit, message, memory->needed_bytes, memory->available_bytes};
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return {kDoesNotFit, "the system ran out of memory; free some, or raise this process's limit"};
  if (dynamic_cast<const InputError*>(&error) != nullptr) return {kBadInput, message};
  return {dynamic_cast<const Interrupted*>(&error) != nullptr ? kStopped : kOther, message};
}

void JobFailure::raise() const {
  if (status == kDoesNotFit) throw MemoryError(message, needed_bytes, available_bytes);
  if (status == kBadInput) throw InputError("{}", message);
  if (status == kStopped) throw Interrupted("{}", message);
  throw Error("{}", message);
}

}  // namespace ferrule
