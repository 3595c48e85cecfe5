#pragma once

#include "nn/model.h"

namespace ferrule {

// The config comes with the defaults that families.cpp has for it.
std::unique_ptr<Model> make_chronos(const Config& config, const TensorTest& is_stored);

}  // namespace ferrule
