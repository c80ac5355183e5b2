// All that the kernel asks of a GPU. tests/native/host_primitives.h gives the same names host
// threads, so the kernel's own source also runs under ThreadSanitizer and AddressSanitizer.
#pragma once

#include <cuda_pipeline.h>

#include <cstdint>
#include <cuda/atomic>

#define DCL_DEVICE __device__ __forceinline__
#define DCL_ROLLED _Pragma("unroll 1")  // where unrolling would only cost registers

namespace dcl::gpu {

using Counter = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

DCL_DEVICE int thread_index() { return threadIdx.x; }
DCL_DEVICE uint32_t block_count() { return gridDim.x; }
DCL_DEVICE void block_barrier() { __syncthreads(); }
DCL_DEVICE void back_off() { __nanosleep(100); }

// Each run of `lanes` lanes gets its values, combined in a fixed order. The whole warp calls it.
template <class Real, class Combine>
DCL_DEVICE Real warp_reduce(Real value, int lanes, Combine combine) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    const Real other = __shfl_xor_sync(0xffffffffu, value, step);
    value = step < lanes ? combine(value, other) : value;
  }
  return value;
}

// The increments return the old value.
DCL_DEVICE uint32_t increment_relaxed(uint32_t& counter) {
  return Counter(counter).fetch_add(1, cuda::memory_order_relaxed);
}
DCL_DEVICE uint32_t increment_acq_rel(uint32_t& counter) {
  return Counter(counter).fetch_add(1, cuda::memory_order_acq_rel);
}
DCL_DEVICE uint32_t load_relaxed(uint32_t& counter) {
  return Counter(counter).load(cuda::memory_order_relaxed);
}
DCL_DEVICE uint32_t load_acquire(uint32_t& counter) {
  return Counter(counter).load(cuda::memory_order_acquire);
}

// Tells the compiler that an address from the table is in global memory, not shared or local.
DCL_DEVICE char* global(char* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

// Stores 16 bytes that the kernel has done with, so they are the first to leave the cache.
template <class T>
DCL_DEVICE void store_last(T* to, const T& value) {
#ifdef DCL_STREAM
  __stcs(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4&>(value));
#else
  *to = value;
#endif
}

// Global to shared memory without passing through a register (a plain copy before sm_80). The
// calling thread may read the result after await_copies().
template <class T>
DCL_DEVICE void copy_async(T* to, const T* from) {
  __pipeline_memcpy_async(to, from, sizeof(T));
}
DCL_DEVICE void await_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

}  // namespace dcl::gpu
