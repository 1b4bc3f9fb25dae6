// Chooses kernels at run time, so that one wheel runs anywhere.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tailrace {

// The instruction sets that this processor runs, slowest first.
std::vector<std::string> instruction_sets();

const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace tailrace
