#pragma once

#include <span>
#include <string>
#include <vector>

// What the other os*.cpp need of macOS where they use /proc or prctl on Linux.
namespace ferrule::os {

// Empty if there is no such variable.
std::string sysctl_text(const char* name);

// Of those processes.
std::vector<int> children_of(std::span<const int> parents);

// Starts a small process that kills this one when its parent ends. A thread could not do so for a process that is
// suspended, and Apple's frameworks refuse to start in the fork of a process with several threads.
void start_parent_watchdog();

}  // namespace ferrule::os
