#include "backend/rig.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "backend/cpu/cpu_device.h"
#include "backend/mlx_tolerance.h"
#include "backend/open_device.h"
#include "core/error.h"
#include "support/missing_device.h"

namespace ferrule::testing {
namespace {

// All ones are a NaN in every float type.
constexpr std::byte kPoison{0xFF};
constexpr int64_t kGuardBytes = 256;

struct Opened {
  std::vector<std::unique_ptr<Device>> devices;
  std::string refusal;
};

Opened open_variants(const std::string& name) {
  Opened opened;
  try {
    opened.devices.push_back(open_device(name, 2));
  } catch (const InputError& error) {
    opened.refusal = error.what();
  }
  if (name != "cpu") return opened;
  // Three threads split work unevenly.
  int threads = 3;
  opened.devices.push_back(cpu::open({.threads = threads, .onednn = cpu::OneDnnUse::Always}));
  for (const std::string& simd : cpu::simd_targets()) {
    opened.devices.push_back(cpu::open({.threads = threads, .simd = simd, .onednn = cpu::OneDnnUse::Never}));
    threads = threads == 1 ? 2 : 1;
  }
  return opened;
}

std::map<std::string, Opened>& opened_devices() {
  static std::map<std::string, Opened> opened;
  return opened;
}

// Devices close before main() returns, while their libraries still work.
class CloseDevices : public ::testing::Environment {
  void TearDown() override { opened_devices().clear(); }
};
const auto* const kCloseDevices = ::testing::AddGlobalTestEnvironment(new CloseDevices);

// Every buffer is a whole number of words.
Tensor as_words(std::byte* data, size_t bytes) {
  const auto words = static_cast<int64_t>(bytes / 4);
  return {data, DType::I32, 1, words, words};
}

bool is_long_run() { return os::environment("FERRULE_LONG").has_value(); }

// MLX's CPU back end multiplies slowly, and runs the delta rule as ops for each token. So a quick run takes bfloat16
// alone, and leaves out the largest cases and those that fall back to the CPU device.
bool is_slow_on_mlx(DType type) {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::string name = std::string(test.test_suite_name()) + '.' + test.name();
  if (name.find("RoutingTest") != std::string::npos) return false;
  constexpr std::array kSlow = {
      "GatedDeltaOnPacked", "GatedDeltaOverMany", "GatedDeltaWithRepeated", "ResultsRepeat",  "OfManyTiles",
      "RowRanges",          "LatentTest",         "HeadMatmulTest",         "MambaTest.Scan", "Units"};
  return type != DType::BF16 ||
         std::ranges::any_of(kSlow, [&](const char* part) { return name.find(part) != std::string::npos; });
}

// MLX's Metal kernels may sum in any order.
bool checks_a_second_run(const Device& device) {
  return device.info().backend() != "mlx" || (is_long_run() && !device.info().accelerator);
}

Matrix decode(const Tensor& host) {
  Matrix matrix(host.rows, host.cols);
  std::vector<float> floats(host.cols);
  for (int64_t row = 0; row < host.rows; ++row) {
    if (host.dtype == DType::I32) {
      std::copy_n(host.as<int32_t>(row), host.cols, matrix[row]);
    } else if (host.dtype == DType::U32) {
      std::copy_n(host.as<uint32_t>(row), host.cols, matrix[row]);
    } else if (host.dtype == DType::U8) {
      std::copy_n(host.as<uint8_t>(row), host.cols, matrix[row]);
    } else {
      convert_floats(host.address(row), host.dtype, floats.data(), DType::F32, floats.size());
      std::ranges::copy(floats, matrix[row]);
    }
  }
  return matrix;
}

void expect_close(const Outcome& outcome, const Matrix& actual) {
  const DType type = outcome.tensor.dtype;
  const double rounding = type == DType::I32 || type == DType::U32 ? 0 : roundoff(type);
  int64_t misses = 0;
  std::string first;
  for (size_t i = 0; i < outcome.value.values.size(); ++i) {
    const double got = actual.values[i];
    const double want = outcome.value.values[i];
    const double slack = outcome.slack.values[i];
    const double bound = slack + rounding * (std::abs(want) + slack) + underflow(type);
    const bool matches = std::isfinite(want) ? std::abs(got - want) <= bound : got == want;
    if (matches || (std::isnan(want) && std::isnan(got)) || misses++ >= 4) continue;
    first += format_text("\n  [{}, {}] is {}, not {} within {}", i / actual.cols, i % actual.cols, got, want, bound);
  }
  EXPECT_EQ(misses, 0) << outcome.name << " [" << actual.rows << ", " << actual.cols << "]" << first;
}

}  // namespace

std::vector<Platform> platforms() {
  std::vector<Platform> all;
  for (const char* device : {"cpu", "cuda", "mlx"}) {
    for (const DType dtype : {DType::F32, DType::BF16, DType::F16}) all.push_back({device, dtype});
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(On, KernelTest, ::testing::ValuesIn(platforms()), ::testing::PrintToStringParamName());

void KernelTest::SetUp() {
  if (GetParam().device == "mlx") {
    if (!std::filesystem::exists(os::own_file("libferrule_mlx.so"))) GTEST_SKIP() << "built without MLX";
    if (!is_long_run() && is_slow_on_mlx(dtype())) GTEST_SKIP() << "./run test --long";
  }
  const auto [entry, is_new] = opened_devices().try_emplace(GetParam().device);
  if (is_new) entry->second = open_variants(entry->first);
  // MLX needs no GPU.
  if (GetParam().device == "mlx") {
    ASSERT_EQ(entry->second.refusal, "");
  }
  if (!entry->second.refusal.empty()) SKIP_WITHOUT_DEVICE(entry->second.refusal);
  for (const auto& variant : entry->second.devices) devices_.push_back(variant.get());
}

void KernelTest::start_case(Layout layout) {
  buffers_.clear();
  layout_ = layout;
}

Tensor KernelTest::output(int64_t rows, int64_t cols, DType type) {
  const auto element = static_cast<int64_t>(size_of(type));
  int64_t stride = cols;
  if (layout_ == Layout::Padded) stride = round_up<int64_t>(cols + 1, 64);
  if (layout_ == Layout::Ragged) stride = (cols + 2) | 1;
  const int64_t offset = kGuardBytes + (layout_ == Layout::Ragged ? element : 0);
  const size_t bytes = round_up(offset + rows * stride * element + kGuardBytes, kGuardBytes);
  buffers_.push_back({device().allocate(bytes), Bytes(bytes, kPoison)});
  return {buffers_.back().memory.get() + offset, type, rows, cols, stride};
}

Tensor KernelTest::dense_output(int64_t rows, int64_t cols, DType type) {
  const Layout layout = std::exchange(layout_, Layout::Dense);
  const Tensor tensor = output(rows, cols, type);
  layout_ = layout;
  return tensor;
}

Tensor KernelTest::random(int64_t rows, int64_t cols, double deviation, DType type) {
  const Tensor tensor = output(rows, cols, type);
  const double width = deviation * std::sqrt(12.0);
  write(tensor, [&](int64_t, int64_t) { return width * (random_uniform(1, draws_++) - 0.5); });
  return tensor;
}

Tensor KernelTest::integers(const std::vector<int32_t>& values, int64_t rows) {
  const Tensor tensor = output(rows, std::ssize(values) / rows, DType::I32);
  write(tensor, [&](int64_t row, int64_t col) { return values[row * tensor.cols + col]; });
  return tensor;
}

KernelTest::Place KernelTest::locate(const Tensor& tensor) const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const size_t offset = reinterpret_cast<size_t>(tensor.data) - reinterpret_cast<size_t>(buffers_[i].memory.get());
    if (offset < buffers_[i].mirror.size()) return {i, offset};
  }
  throw Error("the tensor is not of this case");
}

Matrix KernelTest::read(const Tensor& tensor) const {
  const Place place = locate(tensor);
  Tensor host = tensor;
  host.data = const_cast<std::byte*>(buffers_[place.buffer].mirror.data()) + place.offset;
  return decode(host);
}

void KernelTest::write(const Tensor& tensor, const std::function<double(int64_t, int64_t)>& value) {
  const Place place = locate(tensor);
  Tensor host = tensor;
  host.data = buffers_[place.buffer].mirror.data() + place.offset;
  std::vector<float> floats(host.cols);
  for (int64_t row = 0; row < host.rows; ++row) {
    if (host.dtype == DType::I32) {
      for (int64_t col = 0; col < host.cols; ++col) host.as<int32_t>(row)[col] = static_cast<int32_t>(value(row, col));
    } else if (host.dtype == DType::U32) {
      for (int64_t col = 0; col < host.cols; ++col)
        host.as<uint32_t>(row)[col] = static_cast<uint32_t>(value(row, col));
    } else if (host.dtype == DType::U8) {
      for (int64_t col = 0; col < host.cols; ++col) host.as<uint8_t>(row)[col] = static_cast<uint8_t>(value(row, col));
    } else {
      for (int64_t col = 0; col < host.cols; ++col) floats[col] = static_cast<float>(value(row, col));
      convert_floats(floats.data(), DType::F32, host.address(row), host.dtype, floats.size());
    }
  }
}

void KernelTest::write(const Tensor& tensor, int64_t row, int64_t col, double value) {
  write(tensor.row_range(row, 1).col_range(col, 1), [&](int64_t, int64_t) { return value; });
}

KernelTest::Scratch KernelTest::poisoned_scratch(const Device& runner, std::span<const Kernel> calls) const {
  size_t bytes = 0;
  for (const Kernel& call : calls) bytes = std::max(bytes, runner.scratch_bytes(call));
  const Bytes poison(round_up<size_t>(bytes, 4) + kGuardBytes, kPoison);
  DeviceMemory memory = device().allocate(poison.size());
  device().upload(as_words(memory.get(), poison.size()), poison.data());
  const std::span<std::byte> span(memory.get(), bytes);
  return {std::move(memory), span};
}

void KernelTest::expect_guard_intact(const Scratch& scratch) const {
  Bytes guard(kGuardBytes);
  device().download(guard.data(),
                    as_words(scratch.memory.get() + round_up<size_t>(scratch.bytes.size(), 4), guard.size()));
  EXPECT_TRUE(guard == Bytes(kGuardBytes, kPoison)) << "the call wrote past its scratch";
}

void KernelTest::upload_mirrors() const {
  for (const Buffer& buffer : buffers_) {
    device().upload(as_words(buffer.memory.get(), buffer.mirror.size()), buffer.mirror.data());
  }
}

std::vector<KernelTest::Bytes> KernelTest::download_all() const {
  std::vector<Bytes> all;
  for (const Buffer& buffer : buffers_) {
    all.emplace_back(buffer.mirror.size());
    device().download(all.back().data(), as_words(buffer.memory.get(), buffer.mirror.size()));
  }
  return all;
}

void KernelTest::compare(const Outcomes& outcomes, std::vector<Bytes> results) const {
  for (const Outcome& outcome : outcomes) {
    const Place place = locate(outcome.tensor);
    Tensor host = outcome.tensor;
    host.data = results[place.buffer].data() + place.offset;
    expect_close(outcome, decode(host));
    // With the outputs put back, nothing may differ.
    for (int64_t row = 0; row < host.rows; ++row) {
      const auto offset = host.address(row) - results[place.buffer].data();
      std::memcpy(host.address(row), buffers_[place.buffer].mirror.data() + offset, host.cols * size_of(host.dtype));
    }
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const Bytes& before = buffers_[i].mirror;
    if (std::memcmp(before.data(), results[i].data(), before.size()) == 0) continue;
    ADD_FAILURE() << "a stray write into tensor " << i << " of the case, at byte "
                  << std::ranges::mismatch(before, results[i]).in1 - before.begin() - kGuardBytes;
  }
}

Outcomes KernelTest::outcomes_of(const Kernel& call) const {
  const Reader reader = [this](const Tensor& tensor) { return read(tensor); };
  Outcomes outcomes = std::visit([&](const auto& kernel) { return twin(kernel, reader); }, call);
  if (GetParam().device == "mlx") allow_for_mlx(call, outcomes);
  return outcomes;
}

void KernelTest::check(const Kernel& call) {
  SCOPED_TRACE((std::array{"dense", "padded", "ragged"}).at(static_cast<size_t>(layout_)));
  Outcomes outcomes = outcomes_of(call);
  if (const auto* attention = std::get_if<kernel::Attention>(&call); attention && GetParam().device == "mlx") {
    // That device neither writes nor reads log_sum_exp. The backward twin reads it, so it gets the forward twin's.
    const auto exact = std::ranges::find(outcomes, attention->log_sum_exp, &Outcome::tensor);
    write(exact->tensor, [&](int64_t row, int64_t col) { return exact->value[row][col]; });
    outcomes.erase(exact);
  }
  const std::span<const Kernel> calls(&call, 1);
  std::vector<Bytes> kept;
  for (Device* runner : devices_) {
    SCOPED_TRACE(runner->info().description);
    const Scratch scratch = poisoned_scratch(*runner, calls);
    upload_mirrors();
    runner->run(calls, scratch.bytes);
    std::vector<Bytes> results = download_all();
    if (kept.empty()) kept = results;
    compare(outcomes, std::move(results));
    if (runner->info().captures) {
      SCOPED_TRACE("captured");
      upload_mirrors();
      const std::unique_ptr<Graph> graph = runner->capture(calls, scratch.bytes);
      compare({}, download_all());
      graph->launch();
      compare(outcomes, download_all());
    } else if (runner == devices_.front() && checks_a_second_run(*runner)) {
      upload_mirrors();
      runner->run(calls, scratch.bytes);
      EXPECT_TRUE(download_all() == kept) << "a second run gave other bits";
    }
    expect_guard_intact(scratch);
  }
  for (size_t i = 0; i < buffers_.size(); ++i) buffers_[i].mirror = std::move(kept[i]);
}

void KernelTest::run(const Kernel& call) {
  const Scratch scratch = poisoned_scratch(device(), {&call, 1});
  upload_mirrors();
  device().run({&call, 1}, scratch.bytes);
  std::vector<Bytes> results = download_all();
  for (size_t i = 0; i < buffers_.size(); ++i) buffers_[i].mirror = std::move(results[i]);
}

void KernelTest::check_again_after(const Kernel& call, const std::function<void()>& change) {
  const std::span<const Kernel> calls(&call, 1);
  const Scratch scratch = poisoned_scratch(device(), calls);
  check(call);
  const std::unique_ptr<Graph> graph = device().info().captures ? device().capture(calls, scratch.bytes) : nullptr;
  change();
  if (graph) {
    SCOPED_TRACE("captured before its inputs changed");
    upload_mirrors();
    graph->launch();
    compare(outcomes_of(call), download_all());
  }
  check(call);
}

void KernelTest::check_as_list(const std::vector<Kernel>& calls) {
  const Scratch scratch = poisoned_scratch(device(), calls);
  upload_mirrors();
  for (const Kernel& call : calls) {
    device().run({&call, 1}, scratch.bytes);
    device().synchronize();
  }
  const std::vector<Bytes> one_by_one = download_all();
  upload_mirrors();
  device().run(calls, scratch.bytes);
  EXPECT_TRUE(download_all() == one_by_one);
  if (!device().info().captures) return;
  const std::unique_ptr<Graph> graph = device().capture(calls, scratch.bytes);
  for (int replay = 0; replay < 2; ++replay) {
    upload_mirrors();
    graph->launch();
    EXPECT_TRUE(download_all() == one_by_one) << "replay " << replay;
  }
}

void KernelTest::expect_same_bits(const std::vector<Kernel>& calls, const std::vector<Kernel>& others) {
  const auto results = [&](Device& runner, const std::vector<Kernel>& list) {
    const Scratch scratch = poisoned_scratch(runner, list);
    upload_mirrors();
    runner.run(list, scratch.bytes);
    return download_all();
  };
  if (GetParam().device != "cpu") {
    EXPECT_TRUE(results(device(), calls) == results(device(), others));
    return;
  }
  for (const std::string& simd : cpu::simd_targets()) {
    const std::unique_ptr<Device> alone = cpu::open({.threads = 1, .simd = simd});
    const std::unique_ptr<Device> several = cpu::open({.threads = 3, .simd = simd});
    EXPECT_TRUE(results(*alone, calls) == results(*several, others)) << simd;
  }
}

Tensor KernelTest::shape(int64_t rows, int64_t cols, DType type) {
  alignas(kGuardBytes) static std::byte nowhere;
  return {&nowhere, type, rows, cols, cols};
}

void KernelTest::expect_scratch_grows_with(int64_t largest, const std::function<Kernel(int64_t)>& call_of_size) const {
  for (const Device* runner : devices_) {
    size_t smaller = 0;
    for (int64_t size = 1; size <= largest; size += 1 + size / 40) {
      const size_t bytes = runner->scratch_bytes(call_of_size(size));
      ASSERT_GE(bytes, smaller) << "at size " << size << " on " << runner->info().description;
      smaller = bytes;
    }
  }
}

}  // namespace ferrule::testing
