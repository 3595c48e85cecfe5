// Stands in for Apple's header in the cross build, with what metal-cpp takes from it.
#pragma once

#include <MacTypes.h>
#include <dispatch/dispatch.h>

#include <cstring>

using CFTimeInterval = double;
