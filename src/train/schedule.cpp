#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace ferrule {

double Schedule::rate(int64_t index, int64_t total) const {
  const auto warmup =
      warmup_steps > 0 ? static_cast<double>(warmup_steps) : std::ceil(warmup_ratio * static_cast<double>(total));
  const double done = static_cast<double>(index) - warmup;
  if (done < 0) return peak * static_cast<double>(index) / warmup;

  const double span = std::max(1.0, static_cast<double>(total) - warmup);
  const double progress = done / span;
  const auto cosine = [](double share) { return 0.5 * (1 + std::cos(std::numbers::pi * share)); };
  const double lowest = std::min(peak, floor.value_or(shape == "polynomial" ? 1e-7 : 0));
  const auto between = [&](double height) { return lowest + (peak - lowest) * height; };

  if (shape == "constant") return peak;
  if (shape == "linear") return between(1 - progress);
  if (shape == "cosine") return between(cosine(progress));
  if (shape == "cosine_with_restarts") return between(cosine(std::fmod(static_cast<double>(cycles) * progress, 1)));
  if (shape == "polynomial") return between(std::pow(1 - progress, power));
  if (shape == "wsd") {
    const double stable = std::floor(span * stable_ratio);
    return done < stable ? peak : between(1 - (done - stable) / (span - stable));
  }
  throw InputError("unknown learning rate schedule '{}'", shape);
}

}  // namespace ferrule
