// The CUDA exchange as plain C++ sees it. Each call leaves `device` as the current one: going back
// to another could create a context on it, which torch's own guard knows how to avoid.
#pragma once

#include <string>

#include "job.h"

namespace dcl::gpu {

// Why the kernel cannot run on `device`, or an empty string if it can.
std::string unavailable(int device);

// How many blocks of the job's kernel `device` runs at once.
int resident_blocks(const Job& job, int device);

// One launch on `stream`, with no synchronisation.
void launch(const Job& job, int device, uintptr_t stream, int blocks);

}  // namespace dcl::gpu
