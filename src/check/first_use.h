#pragma once

#include <string>

#include "backend/device.h"

// A verdict on a device is kept in the cache folder, for one build of Ferrule, one GPU and one version of the system.
namespace ferrule::check {

// Runs the short form of the check unless there is a verdict, and throws InputError with the families that disagree.
// Of several processes one runs it, while the others wait.
void require_agreement(Device& device);

// Replaces the verdict. `families` are those that disagree, if any.
void record_verdict(const DeviceInfo& device, const std::string& families);

}  // namespace ferrule::check
