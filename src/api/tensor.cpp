// A loss reads a few thousand scores that are on the host anyway, so it needs neither a device nor a plan as ops do.
#include <ferrule/tensor.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>

#include "core/error.h"
#include "core/sigmoid.h"

namespace ferrule::v1 {

// Every op is linear to first order, so its backward step is a list of slopes.
struct TensorNode {
  struct Slope {
    size_t result = 0;  // elements
    size_t operand = 0;
    double value = 0;
  };
  struct Operand {
    std::shared_ptr<TensorNode> node;
    std::vector<Slope> slopes;
  };

  explicit TensorNode(std::vector<double> own) : values(std::move(own)) {}
  TensorNode(const TensorNode&) = delete;
  TensorNode& operator=(const TensorNode&) = delete;
  // In a loop, since recursion would overflow the stack on a long chain of sums.
  ~TensorNode() {
    while (!operands.empty()) {
      const std::shared_ptr<TensorNode> last = std::move(operands.back().node);
      operands.pop_back();
      if (last.use_count() > 1) continue;
      std::ranges::move(last->operands, std::back_inserter(operands));
      last->operands.clear();
    }
  }

  static TensorNode& of(const Tensor& tensor) { return *tensor.node_; }
  std::vector<Slope>& add_operand(const Tensor& operand) {
    return operands.emplace_back(Operand{operand.node_, {}}).slopes;
  }

  static inline std::atomic<uint64_t> made = 0;
  const uint64_t number = made++;  // higher than its operands'
  std::vector<double> values;
  std::vector<Operand> operands;
};

namespace {

// `function` gives the result, and its slopes by a and by b.
Tensor elementwise(const Tensor& a, const Tensor& b,
                   const std::function<std::array<double, 3>(double, double)>& function) {
  if (a.size() != b.size() && a.size() != 1 && b.size() != 1)
    throw InputError(format_text("tensors of {} and {} elements cannot be combined", a.size(), b.size()));
  const Tensor result(std::vector<double>(a.size() == 1 ? b.size() : a.size()));
  TensorNode& node = TensorNode::of(result);
  node.add_operand(a);
  node.add_operand(b);
  for (size_t i = 0; i < result.size(); ++i) {
    const auto [value, by_a, by_b] = function(a.values()[i % a.size()], b.values()[i % b.size()]);
    node.values[i] = value;
    node.operands[0].slopes.push_back({i, i % a.size(), by_a});
    node.operands[1].slopes.push_back({i, i % b.size(), by_b});
  }
  return result;
}

}  // namespace

Tensor::Tensor(double value) : Tensor(std::vector{value}) {}
Tensor::Tensor(std::vector<double> values) : node_(std::make_shared<TensorNode>(std::move(values))) {}

const std::vector<double>& Tensor::values() const { return node_->values; }

double Tensor::item() const {
  if (size() != 1) throw InputError(format_text("the tensor has {} elements, not one", size()));
  return values().front();
}

Tensor Tensor::slice(size_t first, size_t count) const {
  if (first > size() || count > size() - first)
    throw InputError(format_text("a tensor of {} elements has no {} from {} on", size(), count, first));
  const Tensor result(std::vector<double>(values().data() + first, values().data() + first + count));
  auto& slopes = result.node_->add_operand(*this);
  for (size_t i = 0; i < count; ++i) slopes.push_back({i, first + i, 1});
  return result;
}

Tensor operator+(const Tensor& a, const Tensor& b) {
  return elementwise(a, b, [](double x, double y) { return std::array{x + y, 1.0, 1.0}; });
}

Tensor operator-(const Tensor& a, const Tensor& b) { return a + -b; }
Tensor operator-(const Tensor& x) { return x * -1; }

Tensor operator*(const Tensor& a, const Tensor& b) {
  return elementwise(a, b, [](double x, double y) { return std::array{x * y, y, x}; });
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  return elementwise(a, b, [](double x, double y) { return std::array{x / y, 1 / y, -x / y / y}; });
}

Tensor maximum(const Tensor& a, const Tensor& b) {
  return elementwise(a, b, [](double x, double y) {
    // As in PyTorch, a tie shares the gradient, and NaN wins.
    const double share = x == y ? 0.5 : x > y || std::isnan(x) ? 1 : 0;
    return std::array{share > 0 ? x : y, share, 1 - share};
  });
}

Tensor minimum(const Tensor& a, const Tensor& b) { return -maximum(-a, -b); }

Tensor exp(const Tensor& x) {
  return elementwise(x, 0, [](double own, double) { return std::array{std::exp(own), std::exp(own), 0.0}; });
}

Tensor log(const Tensor& x) {
  return elementwise(x, 0, [](double own, double) { return std::array{std::log(own), 1 / own, 0.0}; });
}

Tensor log_sigmoid(const Tensor& x) {
  return elementwise(
      x, 0, [](double own, double) { return std::array{ferrule::log_sigmoid(own), ferrule::sigmoid(-own), 0.0}; });
}

Tensor sum(const Tensor& x) {
  const Tensor result = std::accumulate(x.values().begin(), x.values().end(), 0.0);
  auto& slopes = TensorNode::of(result).add_operand(x);
  for (size_t i = 0; i < x.size(); ++i) slopes.push_back({0, i, 1});
  return result;
}

Tensor mean(const Tensor& x) { return sum(x) / static_cast<double>(x.size()); }

Tensor concatenate(const std::vector<Tensor>& parts) {
  const Tensor result(std::vector<double>{});
  TensorNode& node = TensorNode::of(result);
  for (const Tensor& part : parts) {
    auto& slopes = node.add_operand(part);
    for (size_t i = 0; i < part.size(); ++i) slopes.push_back({node.values.size() + i, i, 1});
    node.values.insert(node.values.end(), part.values().begin(), part.values().end());
  }
  return result;
}

std::vector<Tensor> gradients(const Tensor& result, const std::vector<Tensor>& inputs) {
  result.item();
  const auto later = [](const TensorNode* a, const TensorNode* b) { return a->number > b->number; };
  // Newest first, so that a node has all of its gradient when its turn comes. Its operands enter behind it.
  std::map<const TensorNode*, std::vector<double>, decltype(later)> reached = {{&TensorNode::of(result), {1}}};
  for (const auto& [node, gradient] : reached) {
    for (const auto& [operand, slopes] : node->operands) {
      std::vector<double>& own = reached.try_emplace(operand.get(), operand->values.size()).first->second;
      for (const TensorNode::Slope& slope : slopes) own[slope.operand] += gradient[slope.result] * slope.value;
    }
  }
  std::vector<Tensor> found;
  for (const Tensor& input : inputs)
    found.emplace_back(reached.try_emplace(&TensorNode::of(input), input.size()).first->second);
  return found;
}

}  // namespace ferrule::v1
