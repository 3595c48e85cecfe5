#include "backend/mlx/lazy_memory.h"

#include <mlx/compile_impl.h>
#include <mlx/primitives.h>
#include <mlx/transforms.h>

#include <algorithm>

#include "backend/mlx/trace.h"
#include "core/error.h"

namespace ferrule::mlx {
namespace {

// About two layers, so that the GPU works while the host builds the next ones.
constexpr int kCallsPerSubmission = 48;
// Reads and writes search all of them.
constexpr size_t kMostPendingValues = 256;

// Whether the value may turn out to be a view of an arena, which would change with it.
bool may_share_an_arena(const array& value) {
  constexpr std::array<std::string_view, 12> kViews = {"Reshape", "Slice",      "Transpose", "Broadcast",
                                                       "Flatten", "Unflatten",  "Squeeze",   "ExpandDims",
                                                       "Split",   "Contiguous", "Copy",      "View"};
  const array* source = &value;
  while (source->status() == array::Status::unscheduled) {
    if (std::ranges::find(kViews, std::string_view(source->primitive().name())) == kViews.end()) return false;
    source = &source->inputs().front();
  }
  return !source->data_shared_ptr()->is_owned();
}

array independent(const array& value) { return may_share_an_arena(value) ? duplicate(value) : value; }

}  // namespace

LazyMemory::LazyMemory(Options options, void (*on_progress)())
    : options_(std::move(options)), on_progress_(on_progress), order_{buffers_.allocate(4), DType::I32, 1, 1, 1} {
  if (!order_) throw InputError("MLX cannot allocate any memory");
  if (!options_.trace_file.empty()) trace_ = std::make_unique<Trace>(options_.trace_file);
}

LazyMemory::~LazyMemory() { abandon(); }

array LazyMemory::read(const Tensor& tensor, const mx::Shape& shape) {
  if (!pending_.overlap(tensor)) return buffers_.view(tensor, shape);
  if (std::optional<array> value = pending_.read(tensor, shape, buffers_, batch_bytes_)) return *value;
  store_pending();
  return buffers_.view(tensor, shape);
}

array LazyMemory::read_transposed(const Tensor& tensor) {
  return pending_.overlap(tensor) ? mx::transpose(read(tensor)) : buffers_.transposed_view(tensor);
}

array LazyMemory::read_in_place(const Tensor& tensor) {
  if (pending_.overlap(tensor)) store_pending();
  return buffers_.view(tensor);
}

const int32_t* LazyMemory::read_on_host(const Tensor& tensor) {
  const Span span = span_of(tensor);
  if (pending_.overlap(tensor) || std::ranges::any_of(written_, [&](const Span& one) { return one.overlaps(span); }))
    finish();
  return tensor.as<int32_t>();
}

void LazyMemory::write(const Tensor& tensor, const array& value) {
  if (std::cmp_not_equal(value.size(), tensor.count()))
    throw Error("a kernel gave {} values for a {} x {} tensor", value.size(), tensor.rows, tensor.cols);
  pending_.add(tensor, independent(mx::astype(value, type_of(tensor.dtype))));
}

void LazyMemory::add_to(const Tensor& total, const array& value) {
  if (total) write(total, read(total) + mx::reshape(value, dims(total.rows, total.cols)));
}

array LazyMemory::keep(const array& value) { return kept_.emplace_back(independent(value)); }

array LazyMemory::run(OwnKernel kernel) {
  if (std::ranges::any_of(kernel.targets, [&](const Tensor& target) { return pending_.overlap(target); }))
    store_pending();
  return launch(std::move(kernel));
}

array LazyMemory::launch(OwnKernel kernel) {
  Arrays earlier = std::exchange(kept_, {});
  for (PendingValues::Entry& entry : pending_.entries()) {
    if (!std::exchange(entry.is_submitted, true)) earlier.push_back(entry.value);
  }
  for (const Tensor& target : kernel.targets) written_.push_back(span_of(target));
  unsubmitted_calls_ = 0;
  const auto submit = [&](const Arrays& results) {
    if (!trace_) return mx::async_eval(results);
    trace_->count_ops(results, [&] { mx::async_eval(results); });
  };

  if (options_.own_kernels) {
    last_submitted_ = as_primitive(std::move(kernel), earlier, buffers_.view(order_));
    submit({*last_submitted_});
    return *last_submitted_;
  }
  earlier.insert(earlier.end(), kernel.inputs.begin(), kernel.inputs.end());
  submit(earlier);
  mx::eval(earlier);
  if (trace_) trace_->count_wait();
  last_submitted_ = run_on_host(kernel);
  return *last_submitted_;
}

Arrays LazyMemory::apply_all(Formula formula, DType type, const Arrays& inputs) const {
  const auto in_float32 = [formula, type](Arrays values) {
    for (array& value : values) {
      if (mx::issubdtype(value.dtype(), mx::floating)) value = wide(value);
    }
    Arrays results = formula(values);
    for (array& result : results) result = mx::astype(result, type_of(type));
    return results;
  };
  if (!options_.fuse) return in_float32(inputs);
  // MLX keeps one trace for each id, list of constants, and types and ranks of the inputs.
  return mx::detail::compile(std::function<Arrays(const Arrays&)>(in_float32), reinterpret_cast<uintptr_t>(formula),
                             /*shapeless=*/true, {static_cast<uint64_t>(type)})(inputs);
}

void LazyMemory::expect(size_t bytes) {
  if (batch_bytes_ > 0 && batch_bytes_ + bytes > options_.batch_bytes) end_batch();
  if (pending_.entries().size() > kMostPendingValues) store_pending();
  batch_bytes_ += bytes;
}

int64_t LazyMemory::half_batch(size_t bytes_each) const {
  return static_cast<int64_t>(std::max<size_t>(1, options_.batch_bytes / 2 / std::max<size_t>(bytes_each, 1)));
}

void LazyMemory::in_pieces(int64_t count, size_t bytes_each, const std::function<void(Piece)>& work,
                           size_t fixed_bytes) {
  const size_t room = options_.batch_bytes - std::min(fixed_bytes, options_.batch_bytes / 2);
  const auto step = static_cast<int64_t>(std::max<size_t>(1, room / std::max<size_t>(bytes_each, 1)));
  for (int64_t first = 0; first < count; first += step) {
    const Piece piece{first, std::min(step, count - first)};
    expect(fixed_bytes + piece.count * bytes_each);
    work(piece);
  }
}

// A store that only submits the work before it.
RowCopy LazyMemory::no_change() const { return {array({0}, mx::Shape{1, 1}), order_}; }

void LazyMemory::begin_call() {
  if (trace_) trace_->count_call();
  if (++unsubmitted_calls_ > kCallsPerSubmission && options_.own_kernels) store({no_change()});
}

void LazyMemory::store_pending() {
  std::vector<RowCopy> copies;
  for (const PendingValues::Entry& entry : pending_.entries()) {
    copies.push_back({mx::reshape(entry.value, dims(entry.tensor.rows, entry.tensor.cols)), entry.tensor});
    if (trace_) trace_->count_stored(entry.tensor.bytes());
  }
  if (copies.empty() && kept_.empty()) return;
  if (copies.empty()) copies.push_back(no_change());
  launch(store_kernel(copies, buffers_));
  pending_.entries().clear();
}

void LazyMemory::end_batch() {
  store_pending();
  batch_bytes_ = 0;
  if (std::optional<array> before = std::exchange(last_batch_, last_submitted_)) {
    before->wait();
    if (trace_) trace_->count_wait();
  }
  on_progress_();
}

void LazyMemory::finish() {
  store_pending();
  batch_bytes_ = 0;
  if (!last_submitted_) return;
  // This also waits until MLX has freed the work's arrays.
  mx::synchronize(mx::to_stream({}));
  last_batch_.reset();
  written_.clear();
  std::exchange(last_submitted_, std::nullopt)->wait();
  on_progress_();
  if (!trace_) return;
  trace_->count_wait();
  trace_->write_line();
}

void LazyMemory::abandon() noexcept {
  pending_.entries().clear();
  kept_.clear();
  try {
    finish();
  } catch (const std::exception&) {
    // The caller reports the first error, of which this one follows.
    last_submitted_.reset();
    last_batch_.reset();
  }
}

}  // namespace ferrule::mlx
