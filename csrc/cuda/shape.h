// How a block's threads are laid over members and values, and the work items that follow from it.
#pragma once

#include "plan.h"

#ifndef DCL_BLOCK_THREADS
#define DCL_BLOCK_THREADS 256
#endif

namespace dcl::gpu {

constexpr int kThreads = DCL_BLOCK_THREADS, kWarpBits = 5, kWarp = 1 << kWarpBits;
constexpr int kWarps = kThreads / kWarp;
constexpr int kSlotBits = 3, kSlots = 1 << kSlotBits;  // packs that a thread has in flight
constexpr int kMinColumns = 8;  // packs side by side in a row: one 128-byte line

// A tile is up to kSlots packs a thread, whatever K is: a few members make it wide, and many make
// it tall, with the members dealt out to groups of threads. So blending reads each value once,
// up to K = kSlots * kThreads / kMinColumns; members beyond that are read again from cache.
struct Shape {
  int groups;   // thread t takes the members t / columns + i * groups
  int columns;  // threads in a group, each with one pack of a strip
  int column_bits;
  int rows;    // members a thread, at most
  int strips;  // strips side by side in a tile

  explicit Shape(int members) : groups(1) {
    while (groups * kSlots < members && groups * kMinColumns < kThreads) groups *= 2;
    columns = kThreads / groups;
    column_bits = __builtin_ctz(columns);
    rows = ceil_div(members, groups);
    strips = greater(1, kSlots / rows);
  }
};

// `item_bytes` and `lag_bytes` are tuning parameters; -1 takes the default. The lag's is what all
// `blocks` have in flight: a layer's last sums then end about when its first blend begins.
inline Grain grain(int members, int blocks, int64_t item_bytes, int64_t lag_bytes) {
  const Shape shape(members);
  const int64_t item = item_bytes < 0 ? 64 << 10 : item_bytes;
  const int64_t tile_row = int64_t{shape.columns} * shape.strips * kPackBytes;
  constexpr int64_t kRound = kWarp * kSlots * kPackBytes;  // what a warp has in flight
  Grain grain{};
  grain.whole = item;
  grain.segment_row = greater<int64_t>(1, item / kWarps / kRound) * kRound;
  grain.max_units = 1 << 14;  // one block adds up a layer's partial sums while others wait
  grain.sum_item = greater(item, kWarps * grain.segment_row);
  grain.blend_row = greater<int64_t>(1, item / (tile_row * members)) * tile_row;
  grain.lag = lag_bytes < 0 ? blocks * item : lag_bytes;
  grain.cached = 512 * item;
  return grain;
}

}  // namespace dcl::gpu
