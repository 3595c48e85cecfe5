#include "checkpoint/safetensors.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "core/parallel.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

// Exact in every float type.
float value_at(int64_t index) { return static_cast<float>(index % 251 - 125); }

TensorToWrite counting_tensor(std::string name, DType dtype, std::vector<int64_t> shape) {
  return {std::move(name), dtype, std::move(shape), [dtype](int64_t first, int64_t count, void* target) {
            std::vector<float> values(count);
            for (int64_t i = 0; i < count; ++i) values[i] = value_at(first + i);
            convert_floats(values.data(), DType::F32, target, dtype, count);
          }};
}

bool counts_from(const StoredTensor& tensor, int64_t first) {
  std::vector<float> values(tensor.count() - first);
  tensor.read(first, std::ssize(values), values.data(), DType::F32);
  return std::ranges::all_of(values, [&](float value) { return value == value_at(first++); });
}

class Safetensors : public ::testing::Test {
 protected:
  // Without write_file's syncing, which the properties would wait for hundreds of times.
  TensorFiles open_bytes(const std::string& bytes) {
    std::ofstream(path, std::ios::binary) << bytes;
    return TensorFiles::open_file(path);
  }

  TensorFiles open_header(const std::string& header, size_t data_bytes) {
    const uint64_t length = header.size();
    return open_bytes(std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data_bytes, '\0'));
  }

  TensorFiles open_entry(const std::string& dtype, const std::string& shape, const std::string& range, size_t bytes) {
    return open_header(format_text(R"({{"w":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", dtype, shape, range),
                       bytes);
  }

  std::string sample_bytes() {
    const std::vector tensors = {counting_tensor("a", DType::F32, {2, 3}), counting_tensor("b", DType::BF16, {5}),
                                 counting_tensor("c", DType::F16, {4})};
    write_safetensors(path, tensors, {{"format", "pt"}});
    return read_file(path);
  }

  void write_shard(const std::string& file, const std::string& tensor) {
    write_safetensors(folder / file, std::vector{counting_tensor(tensor, DType::F32, {3})}, {});
  }

  TensorFiles open_index(const std::string& weight_map) {
    write_file(folder / "model.safetensors.index.json", R"({"weight_map":)" + weight_map + "}");
    return TensorFiles::open_model(folder.path());
  }

  testing::ScratchFolder folder;
  fs::path path = folder / "weights.safetensors";
};

TEST_F(Safetensors, WhatIsWrittenIsReadBackAligned) {
  EXPECT_TRUE(rc::check([&] {
    const auto text = rc::gen::container<std::string>(rc::gen::inRange<char>(1, 127));
    const auto size = rc::gen::resize(100, rc::gen::inRange<int64_t>(0, 6));
    std::vector<TensorToWrite> tensors;
    for (const std::string& name : *rc::gen::resize(6, rc::gen::container<std::set<std::string>>(text))) {
      const auto shape = *rc::gen::container<std::vector<int64_t>>(*rc::gen::inRange(0, 4), size);
      tensors.push_back(counting_tensor(name, *rc::gen::element(DType::F32, DType::BF16, DType::F16), shape));
    }
    const auto metadata = *rc::gen::resize(4, rc::gen::container<std::map<std::string, std::string>>(text, text));
    write_safetensors(path, tensors, metadata);

    const TensorFiles files = TensorFiles::open_file(path);
    RC_ASSERT(files.metadata() == metadata);
    RC_ASSERT(files.tensors().size() == tensors.size());
    for (const TensorToWrite& written : tensors) {
      const StoredTensor* stored = files.find(written.name);
      RC_ASSERT(stored != nullptr && stored->shape == written.shape && stored->float_dtype() == written.dtype);
      RC_ASSERT(stored->offset % size_of(written.dtype) == 0U);
      RC_ASSERT(counts_from(*stored, *rc::gen::inRange<int64_t>(0, stored->count() + 1)));
    }
  }));
}

TEST_F(Safetensors, ADamagedHeaderIsRefusedOrStillReadable) {
  const std::string sample = sample_bytes();
  const auto damage_once = [&] {
    std::string bytes = sample;
    const auto position = rc::gen::resize(100, rc::gen::inRange<size_t>(0, sample.size()));
    const auto letter =
        rc::gen::oneOf(rc::gen::arbitrary<char>(), rc::gen::elementOf(std::string(R"(0123456789-.e[]{},:")")));
    for (int edits = *rc::gen::element(1, 1, 2, 4); edits > 0; --edits) bytes[*position] = *letter;
    try {
      const TensorFiles files = open_bytes(bytes);
      for (const StoredTensor& tensor : files.tensors()) {
        RC_ASSERT(tensor.offset + tensor.count() * size_of(tensor.float_dtype()) <= bytes.size());
      }
    } catch (const InputError& error) {
      RC_ASSERT(std::string_view(error.what()).starts_with(path.string()));
    }
  };
  EXPECT_TRUE(rc::check([&] {
    for (int round = 0; round < 20; ++round) damage_once();
  }));
}

TEST_F(Safetensors, EveryCutIsReportedWithTheFirstTensorItHits) {
  const std::string sample = sample_bytes();
  const size_t data = sample.size() - 24 - 10 - 8;
  for (size_t size = 0; size < sample.size(); ++size) {
    const char* tensor = size < data + 24 ? "'a'" : size < data + 34 ? "'b'" : "'c'";
    EXPECT_ERROR(open_bytes(sample.substr(0, size)), InputError,
                 size < data ? "is cut short" : format_text("is cut short at tensor {}", tensor));
  }
}

TEST_F(Safetensors, RefusesImpossibleEntries) {
  EXPECT_ERROR(open_entry("F31", "[1]", "[0,4]", 4), InputError, "tensor 'w' has the unknown dtype 'F31'");
  EXPECT_ERROR(open_entry("F32", "[2]", "[0,4]", 4), InputError, "tensor 'w' is given 4 bytes, but F32 [2] takes 8");
  EXPECT_ERROR(open_entry("F4", "[3]", "[0,1]", 1), InputError, "takes 1.5");
  EXPECT_ERROR(open_entry("F32", "[4294967296,4294967296]", "[0,0]", 0), InputError, "impossible shape");
  EXPECT_ERROR(open_entry("F32", "[4294967296,4294967296,0]", "[0,0]", 0), InputError, "impossible shape");
  for (const char* shape : {"[-1]", "[1.0]", "1", "[[1]]", "[9223372036854775808]"}) {
    EXPECT_ERROR(open_entry("F32", shape, "[0,4]", 4), InputError, "'shape' must be a list of whole numbers");
  }
  EXPECT_ERROR(open_entry("F32", "[1]", "[4,0]", 4), InputError, "must be [begin, end]");
  EXPECT_ERROR(open_entry("F32", "[1]", "[4]", 4), InputError, "must be [begin, end]");
  EXPECT_ERROR(open_entry("F32", "[1]", "[4,8]", 8), InputError, "tensor 'w' starts at offset 4");
  EXPECT_ERROR(open_entry("F32", "[1]", "[0,4]", 7), InputError, "3 bytes follow its last tensor");
}

TEST_F(Safetensors, RefusesImpossibleHeaders) {
  const std::string entry = R"({"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  EXPECT_ERROR(open_header(R"({"w":)" + entry + R"(,"w":)" + entry + "}", 4), InputError, "'w' is listed twice");
  EXPECT_ERROR(open_header(R"({"v":)" + entry + R"(,"w":)" + entry + "}", 4), InputError, "starts at offset 0");
  EXPECT_ERROR(open_header(R"({"w":7})", 0), InputError, "tensor 'w' has no dtype");
  EXPECT_ERROR(open_header(R"({"__metadata__":{"step":7}})", 0), InputError, "must map names to strings");
  EXPECT_ERROR(open_header("[]", 0), InputError, "expected a JSON object");
  EXPECT_ERROR(open_header("", 0), InputError, "not valid JSON");
  EXPECT_ERROR(open_header(std::string(100'000, '['), 0), InputError, "nested more than");
}

TEST_F(Safetensors, NamesFilesOfOtherKinds) {
  EXPECT_ERROR(open_bytes("version https://git-lfs.github.com/spec/v1\n"), InputError, "git lfs pull");
  EXPECT_ERROR(open_bytes("GGUF\3 and more"), InputError, "is a GGUF file");
  EXPECT_ERROR(open_bytes("<!DOCTYPE html>"), InputError, "is not a safetensors file");
  EXPECT_ERROR(TensorFiles::open_file(folder.path()), InputError, "not a regular file");
  EXPECT_ERROR(TensorFiles::open_model(folder.path()), InputError, "has no weights");
  write_file(folder / "pytorch_model-00001-of-00002.bin", "");
  EXPECT_ERROR(TensorFiles::open_model(folder.path()), InputError, "pickle format is not supported");
  write_file(folder / "model-q4.gguf", "");
  EXPECT_ERROR(TensorFiles::open_model(folder.path()), InputError, "GGUF is not supported");
}

TEST_F(Safetensors, ListsOtherTypesButDoesNotReadThemAsFloats) {
  const TensorFiles files = open_entry("I64", "[]", "[0,8]", 8);
  const StoredTensor& tensor = *files.find("w");
  float value = 0;
  EXPECT_EQ(tensor.count(), 1);
  EXPECT_EQ(files.find("v"), nullptr);
  EXPECT_ERROR(tensor.read(0, 1, &value, DType::F32), InputError, "tensor 'w' is stored as I64");
  EXPECT_ERROR(tensor.read(0, 1, &value, DType::I32), InputError, "tensor 'w' is stored as I64");
  EXPECT_ERROR(tensor.read(1, 1, &value, DType::F32), Error, "cannot read 1 elements from element 1");
}

TEST_F(Safetensors, LargeTensorsAreWrittenInPiecesAndReadByManyThreads) {
  TensorToWrite tensor = counting_tensor("w", DType::BF16, {4100, 1024});
  std::vector<int64_t> pieces;
  tensor.produce = [&, produce = tensor.produce](int64_t first, int64_t count, void* target) {
    pieces.push_back(count);
    produce(first, count, target);
  };
  write_safetensors(path, {&tensor, 1}, {});
  EXPECT_THAT(pieces, ::testing::ElementsAre(4096 * 1024, 4 * 1024));

  const TensorFiles files = TensorFiles::open_file(path);
  parallel_tasks(4, 4, [&](size_t task) { EXPECT_TRUE(counts_from(files.tensors()[0], task * 1'000'003)); });
}

TEST_F(Safetensors, AFileThatShrinksWhileOpenIsAnError) {
  const size_t size = sample_bytes().size();
  const TensorFiles files = TensorFiles::open_file(path);
  fs::resize_file(path, size - 1);
  EXPECT_ERROR(counts_from(*files.find("c"), 0), InputError, "cut short");
}

TEST_F(Safetensors, AFailedWriteLeavesTheOldFile) {
  const std::string before = sample_bytes();
  const TensorToWrite failing{"w", DType::F32, {1}, [](int64_t, int64_t, void*) { throw Error("device lost"); }};
  EXPECT_ERROR(write_safetensors(path, {&failing, 1}, {}), Error, "device lost");
  EXPECT_ERROR(write_safetensors(path, std::vector{failing, failing}, {}), Error, "two entries called 'w'");
  EXPECT_EQ(read_file(path), before);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST_F(Safetensors, ShardsAreJoinedAndChecked) {
  write_shard("1.safetensors", "b");
  write_shard("2.safetensors", "a");
  write_shard("3.safetensors", "a");
  const TensorFiles files = open_index(R"({"a":"2.safetensors","b":"1.safetensors"})");
  ASSERT_EQ(files.tensors().size(), 2);
  EXPECT_TRUE(counts_from(*files.find("a"), 0) && counts_from(*files.find("b"), 0));

  EXPECT_ERROR(open_index(R"({"a":"4.safetensors"})"), InputError, "is missing; it should hold tensor 'a'");
  EXPECT_ERROR(open_index(R"({"c":"1.safetensors"})"), InputError, "places tensor 'c' in 1.safetensors");
  EXPECT_ERROR(open_index(R"({"a":"2.safetensors","b":"3.safetensors"})"), InputError, "tensor 'a' is stored twice");
  EXPECT_ERROR(open_index("{}"), InputError, "lists no tensors");
  EXPECT_ERROR(open_index("null"), InputError, "'weight_map' must map names to strings");
  for (const std::string shard : {"../1.safetensors", "/1.safetensors", "x/../../1", "", "1.safetensors\\u0000"}) {
    EXPECT_ERROR(open_index(R"({"a":")" + shard + R"("})"), InputError, "is not a file inside the folder");
  }
}

}  // namespace
}  // namespace ferrule
