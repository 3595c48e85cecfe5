#pragma once

#include <string>

// Handing the hub token to another process, which is started without the variables that hold it.
namespace ferrule {

// The one in HF_TOKEN or its older name, if it is to be used at all. A token file is each host's own.
std::string hub_token_in_environment();
// In place of the variables and the file, unless it is empty. Only before any thread uses the hub.
void use_hub_token(std::string token);

}  // namespace ferrule
