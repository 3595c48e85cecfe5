#pragma once

#include <gtest/gtest.h>

#include "backend/twins.h"

namespace ferrule::testing {

struct Derivative {
  Tensor input;
  Tensor gradient;  // if the backward call adds to it, it must start at zero
};

// Checks a backward twin against central differences of the forward twin, whose last outcome is its result.
template <class Backward>
void expect_twins_agree(const Backward& call, const Tensor& dresult, const std::vector<Derivative>& derivatives,
                        const Reader& read) {
  constexpr double kStep = 1e-5;
  const std::vector<double> weights = read(dresult).values;
  const Outcomes gradients = twin(call, read);
  for (const Derivative& derivative : derivatives) {
    const auto gradient = std::ranges::find(gradients, derivative.gradient, &Outcome::tensor);
    ASSERT_NE(gradient, gradients.end());
    for (int64_t i = 0; i < derivative.input.count(); ++i) {
      const auto loss = [&](double step) {
        const Outcomes outcomes = twin(call.forward, [&](const Tensor& tensor) {
          Matrix values = read(tensor);
          if (tensor == derivative.input) values.values[i] += step;
          return values;
        });
        double sum = 0;
        for (size_t j = 0; j < weights.size(); ++j) sum += weights[j] * outcomes.back().value.values[j];
        return sum;
      };
      const double slope = (loss(kStep) - loss(-kStep)) / (2 * kStep);
      ASSERT_NEAR(gradient->value.values[i], slope, 1e-7 * (1 + std::abs(slope))) << gradient->name << ' ' << i;
    }
  }
}

}  // namespace ferrule::testing
