// Lets the Python tests drive the weights layer by itself. Exit statuses are those of the ferrule program.
#include <iostream>
#include <string>
#include <vector>

#include "checkpoint/adapter/adapter_config.h"
#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "hub/hub.h"

namespace ferrule {
namespace {

void resolve(const std::string& model, const std::string& wanted) {
  const auto progress = [](std::string_view file, uint64_t done, uint64_t total) {
    std::cerr << format_text("progress {} {} {}\n", file, done, total);
  };
  std::cout << resolve_model(model, wanted == "all" ? ModelFiles::All : ModelFiles::Description, progress).string();
}

TensorFiles open(const std::filesystem::path& path) {
  return std::filesystem::is_directory(path) ? TensorFiles::open_model(path) : TensorFiles::open_file(path);
}

void list(const std::string& path) {
  const TensorFiles files = open(path);
  for (const StoredTensor& tensor : files.tensors()) {
    std::cout << format_text("{} {} {}\n", tensor.name, tensor.dtype, shape_text(tensor.shape));
  }
}

void convert(const std::string& source, const std::string& target, DType dtype) {
  const TensorFiles files = open(source);
  std::vector<TensorToWrite> tensors;
  for (const StoredTensor& tensor : files.tensors()) {
    const auto produce = [&tensor, dtype](int64_t first, int64_t count, void* to) {
      tensor.read(first, count, to, dtype);
    };
    tensors.push_back({tensor.name, dtype, tensor.shape, produce});
  }
  write_safetensors(target, tensors, files.metadata());
}

void copy_adapter(const std::string& source, const std::string& target, std::span<const std::string> modules) {
  const AdapterConfig config = AdapterConfig::read(source);
  config.write(target);
  for (const std::string& module : modules) {
    std::cout << format_text("{} {}\n", config.rank_for(module), config.scale_for(module, config.rank_for(module)));
  }
}

void dispatch(std::span<const std::string> words) {
  const auto is = [&](const char* command, size_t arguments) {
    return words.size() > arguments && words[0] == command;
  };
  if (is("resolve", 2)) {
    resolve(words[1], words[2]);
  } else if (is("list", 1)) {
    list(words[1]);
  } else if (is("convert", 3)) {
    convert(words[1], words[2], parse_float_dtype(words[3]));
  } else if (is("adapter", 2)) {
    copy_adapter(words[1], words[2], words.subspan(3));
  } else {
    throw InputError(
        "usage: resolve MODEL all|description, list PATH, convert FROM TO DTYPE, adapter FROM TO MODULE...");
  }
}

int report(const std::exception& error, int status) {
  std::cerr << "error: " << error.what() << '\n';
  return status;
}

}  // namespace
}  // namespace ferrule

int main(int count, char** words) {
  using namespace ferrule;
  os::catch_stop_signals();
  os::ignore_write_signals();
  try {
    dispatch(std::vector<std::string>(words + 1, words + count));
    return 0;
  } catch (const InputError& error) {
    return report(error, 2);
  } catch (const Interrupted& error) {
    return report(error, 130);
  } catch (const std::exception& error) {
    return report(error, 1);
  }
}
