// Stands in for Apple's header in the cross build, with what metal-cpp takes from it.
#pragma once

using IOSurfaceRef = struct __IOSurface*;
