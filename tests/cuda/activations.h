#pragma once

#include <array>

#include "backend/kernels/elementwise.h"

namespace ferrule::testing {

constexpr kernel::Activation kGeGlu{kernel::Activation::Kind::GeGlu};
// The limit is low enough that test values reach it.
constexpr std::array<kernel::Activation, 4> kEveryActivation = {
    {{}, kGeGlu, {kernel::Activation::Kind::ClampedSwiGlu, 1, 1.702F}, {kernel::Activation::Kind::SquaredRelu}}};

}  // namespace ferrule::testing
