// What a block's threads share, and how they work together. Include the primitives first.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/shape.h"

namespace dcl::gpu {

// A member in one layer. It is written only if `beta` is not 0.
template <class Real>
struct alignas(sizeof(Real) == 4 ? 16 : 8) Member {
  char* address;
  Real weight, beta;
};

template <Dtype D>
struct Shared {
  // Each thread uses only its own column, which is loaded in the background.
  Pack<D> stash[kSlots][kThreads];
  Member<RealOf<D>> members[kThreads];  // [group][row]
  Mean<RealOf<D>> means[Pack<D>::kWords][kThreads];
  RealOf<D> moved[kWarps];  // each warp's part of the consensus's squared move
  uint32_t number;
};

// Neighbouring lanes of a warp that add up one thing. Short things get few, so that a warp takes
// several at once. The order of the additions depends only on the length.
struct Lanes {
  int bits;

  static DCL_DEVICE Lanes warp() { return {kWarpBits}; }
  // Enough to have `loads` in flight at once, if a warp can.
  static DCL_DEVICE Lanes loading(int64_t loads) {
    Lanes lanes = warp();
    DCL_ROLLED
    while (lanes.bits && kSlots << (lanes.bits - 1) >= loads) --lanes.bits;
    return lanes;
  }

  DCL_DEVICE int count() const { return 1 << bits; }
  DCL_DEVICE int lane() const { return thread_index() & (count() - 1); }

  // Deals [begin, end) out over the block. Whole warps call `work(i, i < end)`.
  template <class Work>
  DCL_DEVICE void each(uint32_t begin, uint32_t end, Work work) const {
    const uint32_t ahead = (thread_index() % kWarp) >> bits;
    DCL_ROLLED
    for (uint32_t i = begin + (thread_index() >> bits); i - ahead < end; i += kThreads >> bits) {
      work(i, i < end);
    }
  }

  template <class Real>
  DCL_DEVICE Real sum(Real value) const {
    return warp_reduce(value, count(), [](Real a, Real b) { return a + b; });
  }

  template <class Real>
  DCL_DEVICE Real total(const Real* values, uint32_t length) const {
    Real mine = 0;
    DCL_ROLLED
    for (uint32_t first = lane(); first < length; first += kSlots << bits) {
      Real loaded[kSlots];
      DCL_UNROLL
      for (int i = 0; i < kSlots; ++i) {
        loaded[i] = first + (i << bits) < length ? values[first + (i << bits)] : 0;
      }
      DCL_UNROLL
      for (int i = 0; i < kSlots; ++i) mine += loaded[i];
    }
    return sum(mine);
  }
};

template <Dtype D>
struct Team {
  const Job& job;
  const Shape& shape;
  Shared<D>& shared;

  static DCL_DEVICE int lane() { return thread_index() % kWarp; }
  static DCL_DEVICE int warp() { return thread_index() / kWarp; }

  // One thread takes a number for the whole block. The barriers also extend that thread's release
  // to the block's earlier writes, and its acquire to the block's later reads.
  template <class Take>
  DCL_DEVICE uint32_t draw(Take take) const {
    block_barrier();
    if (thread_index() == 0) shared.number = take();
    block_barrier();
    return shared.number;
  }
};

}  // namespace dcl::gpu
