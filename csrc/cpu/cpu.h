// The CPU exchange: picks an instruction set and runs a job on a team of threads.
#pragma once

#include <string>
#include <vector>

#include "plan.h"

namespace dcl::cpu {

// One thread's share of a job. All of the team's threads must be running, as they wait for each
// other.
using Worker = void (*)(const Job&, int thread, int threads);

// The instruction sets that this build and this processor share, best first.
std::vector<std::string> instruction_sets();
Worker worker(const std::string& instruction_set);

// `item_bytes` is a tuning parameter; -1 takes the default.
Grain grain(int members, int64_t item_bytes, bool extrapolate);

void run(const Job& job, Worker worker, int threads);

// Lets another thread run. Out of line, so that the kernels include no threading header.
void yield();

}  // namespace dcl::cpu
