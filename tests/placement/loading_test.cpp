// However a model is loaded and wherever it lives, it has the weights and the output of a serial, resident load.
#include <gtest/gtest.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "backend/open_device.h"
#include "core/error.h"
#include "core/quantize.h"
#include "ops/head.h"
#include "placement/named_tensors.h"
#include "placement/placement.h"
#include "support/missing_device.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

constexpr std::array kDtypes = {DType::F32, DType::BF16, DType::F16};
constexpr std::array kQuantizations = {"", "affine4", "affine8", "mxfp4", "affine3-g32", "nvfp4", "mxfp8", "nf4"};
constexpr int64_t kTokens = 5;

enum class Where : uint8_t { Resident, Disk, Ram, Peer };

struct Shape {
  int64_t vocab = 70;
  int64_t hidden = 64;
  int64_t inner = 96;  // groups of 64 do not divide it, so formats are mixed
  bool tied = false;
};

class Checkpoint {
 public:
  Checkpoint(const Shape& shape, DType dtype)
      : config_({{"model_type", "qwen2"},
                 {"vocab_size", shape.vocab},
                 {"hidden_size", shape.hidden},
                 {"intermediate_size", shape.inner},
                 {"num_hidden_layers", 2},
                 {"num_attention_heads", 2},
                 {"tie_word_embeddings", shape.tied}},
                "test") {
    const ValueSource values = initial_values(1, 0.1F);
    const auto model = make_model(config_);
    std::vector<TensorToWrite> tensors;
    for (const Parameter& parameter : model->parameters()) {
      for (NamedTensor tensor : named_slices(parameter, {})) {
        if (tensor.role == Parameter::Role::Constant) continue;
        tensor.role = Parameter::Role::Matrix;  // so that norms and biases are random too
        tensor.view.dtype = dtype;
        tensors.push_back({tensor.name, dtype, tensor.shape, std::bind_front(values, tensor)});
      }
    }
    write_safetensors(folder_ / "model.safetensors", tensors, {});
  }

  ModelSource open(const Precision& precision) const {
    return {config_, TensorFiles::open_model(folder_.path()), precision, 0};
  }
  const std::filesystem::path& folder() const { return folder_.path(); }

 private:
  Config config_;
  testing::ScratchFolder folder_;
};

class Job {
 public:
  Job(Device& device, Device& other, const Checkpoint& checkpoint, const Precision& precision, Where where, int threads)
      : source_(checkpoint.open(precision)),
        placement_(source_, threads),
        counted_{Workspace(device), Workspace(other)} {
    // Where the model is spread, room for its smallest block leaves that one resident.
    const size_t room =
        where == Where::Resident ? SIZE_MAX : std::ranges::min(placement_.blocks(), {}, &Placement::Block::bytes).bytes;
    placement_.distribute({room, where == Where::Disk ? 0 : SIZE_MAX});
    place(counted_[0], counted_[1], where);
    forward();
    place(reserved_[0].emplace(Workspace::reserve(counted_[0])), reserved_[1].emplace(Workspace::reserve(counted_[1])),
          where);
    placement_.load(checkpoint.folder());
  }

  std::vector<float> forward() {
    Context& context = *contexts_[0];
    Model& model = source_.model();
    context.begin_pass();
    const auto last = static_cast<int32_t>(model.vocab_size() - 1);
    const std::array<int32_t, 2 * kTokens> words = {3, last, 0, 3, last / 2, 0, 1, 2, 3, 4};
    const Tensor inputs = context.lasting(DType::I32, 2, kTokens);
    context.stream().upload(inputs, words.data());
    const Tensor logits = ops::logits(
        context, model.forward(context, {inputs.row_range(0, 1), inputs.row_range(1, 1)}).value, model.head());
    std::vector<float> values(logits.count());
    context.stream().download(values.data(), logits);
    return values;
  }

  // Row after row, as the kernels would see them.
  std::vector<float> weights() {
    std::vector<float> values;
    const auto append = [&](Context& context, const WeightMatrix& matrix) {
      std::vector<std::vector<std::byte>> planes;
      const WeightMatrix host =
          lay_out(matrix.format, matrix.rows(), matrix.cols, [&](DType dtype, int64_t rows, int64_t cols) {
            return Tensor{planes.emplace_back(rows * cols * size_of(dtype)).data(), dtype, rows, cols, cols};
          });
      for (const auto plane : {&WeightMatrix::codes, &WeightMatrix::scales, &WeightMatrix::biases}) {
        if (matrix.*plane) context.stream().download((host.*plane).data, matrix.*plane);
      }
      values.resize(values.size() + matrix.rows() * matrix.cols);
      decode_rows(host, &values[values.size() - matrix.rows() * matrix.cols]);
    };
    for (const Parameter& parameter : source_.model().parameters()) {
      if (parameter.weight.value) append(*contexts_[0], unquantized(parameter.weight.value));
      for (const WeightPart& part : parameter.weight.parts) {
        if (part.fetch) part.fetch(0, part.matrix);
        append(part.peer != nullptr ? *part.peer : *contexts_[0], part.matrix);
      }
    }
    return values;
  }

 private:
  void place(Workspace& main, Workspace& other, Where where) {
    placement_.place({{&contexts_[0].emplace(main, Compile::Off), true},
                      {&contexts_[1].emplace(other, Compile::Off), where == Where::Peer}});
  }

  ModelSource source_;
  Placement placement_;
  std::array<Workspace, 2> counted_;
  std::array<std::optional<Workspace>, 2> reserved_;
  std::array<std::optional<Context>, 2> contexts_;
};

class Loading : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      // One thread computes, so that a race detector sees the loader's threads alone.
      device_ = open_device(GetParam(), 1);
      peer_ = open_device(GetParam(), 1);
    } catch (const InputError& error) {
      SKIP_WITHOUT_DEVICE(error.what());
    }
  }

  void expect_same_as_serial(const Checkpoint& checkpoint, const Precision& precision, std::span<const Where> places,
                             std::span<const int> thread_counts) {
    Job serial(*device_, *cpu_, checkpoint, precision, Where::Resident, 1);
    const std::vector<float> weights = serial.weights();
    const std::vector<float> logits = serial.forward();
    const float largest = std::ranges::max(logits);
    ASSERT_GT(largest, 0.01F);
    // A GPU may pick another kernel for a part of a matrix, which moves the result by a few roundings of its type.
    const float tolerance = GetParam() == "cpu" ? 0 : largest * (precision.dtype == DType::F32 ? 1e-5F : 0x1p-6F);
    for (const Where where : places) {
      for (const int threads : thread_counts) {
        SCOPED_TRACE(format_text("as {} '{}' in place {} on {} threads", name_of(*precision.dtype), precision.quantize,
                                 static_cast<int>(where), threads));
        Job job(*device_, where == Where::Peer ? *peer_ : *cpu_, checkpoint, precision, where, threads);
        ASSERT_TRUE(job.weights() == weights);
        ASSERT_TRUE(
            std::ranges::equal(job.forward(), logits, [&](float a, float b) { return std::abs(a - b) <= tolerance; }));
      }
    }
  }

  std::unique_ptr<Device> cpu_ = open_device("cpu", 1);
  std::unique_ptr<Device> device_;
  std::unique_ptr<Device> peer_;
};

constexpr std::array kPlaces = {Where::Resident, Where::Disk, Where::Ram, Where::Peer};

TEST_P(Loading, EveryCombination) {
  for (const DType stored : kDtypes) {
    const Checkpoint checkpoint({}, stored);
    for (const DType requested : kDtypes) {
      for (const char* quantize : kQuantizations)
        expect_same_as_serial(checkpoint, {requested, quantize}, kPlaces, std::array{4, 16});
    }
  }
}

TEST_P(Loading, AHundredSeededDraws) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    uint64_t position = 0;
    const auto draw = [&](size_t count) { return static_cast<int64_t>(random_bits(seed, position++) % count); };
    // Some tables are large enough to be cut into many pieces, and to outgrow the slot of offloaded weights.
    const Shape shape{seed % 20 == 0 ? 30000 + draw(9000) : 4 + draw(3000), 64 * (1 + draw(2)), 1 + draw(200),
                      draw(2) == 0};
    const Checkpoint checkpoint(shape, kDtypes.at(draw(kDtypes.size())));
    const Precision precision{kDtypes.at(draw(kDtypes.size())), kQuantizations.at(draw(kQuantizations.size()))};
    expect_same_as_serial(checkpoint, precision, std::array{kPlaces.at(draw(kPlaces.size()))},
                          std::array{static_cast<int>(2 + draw(15))});
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, Loading, ::testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace ferrule
