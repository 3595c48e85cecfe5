#include "text/jinja/budget.h"

#include "core/error.h"

namespace ferrule::jinja {
namespace {

thread_local size_t work_left = kMaxWork;

}  // namespace

void reset_work() { work_left = kMaxWork; }

void spend(size_t work) {
  if (work > work_left) throw InputError("stopped at the limit of {} steps", kMaxWork / kStepWork);
  work_left -= work;
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) throw InputError("a text grew past the limit of {}", format_bytes(kMaxTextBytes));
}

Nesting::Nesting(int& depth, int limit) : depth_(depth) {
  if (depth >= limit) throw InputError("nested more than {} levels deep", limit);
  ++depth;
}

}  // namespace ferrule::jinja
