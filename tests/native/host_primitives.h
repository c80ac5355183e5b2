// csrc/cuda/primitives.cuh on host threads. The sanitizers then see every access that the kernel
// makes, and every ordering that it relies on. This checks logic, not speed.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/shape.h"

#define DCL_DEVICE inline
#define DCL_ROLLED

namespace dcl::gpu {

class HostBarrier {
 public:
  explicit HostBarrier(int threads = kWarp) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~HostBarrier() { pthread_barrier_destroy(&barrier_); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

struct HostBlock {
  HostBarrier barrier{kThreads}, warp_barriers[kWarps];
  double lanes[2][kThreads];
};

struct HostThread {
  HostBlock* block;
  int index;
  uint32_t blocks;
  int turn = 0;  // which of the block's two sets of lanes the next warp_reduce uses
  std::vector<std::function<void()>> copies{};
};

inline thread_local HostThread* self;

inline int thread_index() { return self->index; }
inline uint32_t block_count() { return self->blocks; }
inline void block_barrier() { self->block->barrier.wait(); }
inline void back_off() { std::this_thread::yield(); }
inline char* global(char* address) { return address; }

template <class Real, class Combine>
Real warp_reduce(Real value, int count, Combine combine) {
  const int warp = self->index / kWarp;
  double* lanes = self->block->lanes[self->turn ^= 1] + warp * kWarp;
  lanes[self->index % kWarp] = value;
  self->block->warp_barriers[warp].wait();
  Real sums[kWarp];
  lanes += self->index % kWarp / count * count;
  for (int lane = 0; lane < count; ++lane) sums[lane] = static_cast<Real>(lanes[lane]);
  for (int step = count / 2; step > 0; step /= 2) {
    for (int lane = 0; lane < step; ++lane) sums[lane] = combine(sums[lane], sums[lane + step]);
  }
  return sums[0];
}

inline uint32_t increment_relaxed(uint32_t& counter) {
  return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED);
}
inline uint32_t increment_acq_rel(uint32_t& counter) {
  return __atomic_fetch_add(&counter, 1, __ATOMIC_ACQ_REL);
}
inline uint32_t load_relaxed(uint32_t& counter) {
  return __atomic_load_n(&counter, __ATOMIC_RELAXED);
}
inline uint32_t load_acquire(uint32_t& counter) {
  return __atomic_load_n(&counter, __ATOMIC_ACQUIRE);
}

template <class T>
void store_last(T* to, const T& value) {
  *to = value;
}

// A copy lands as late as it may, so reading it too early gives a wrong result.
template <class T>
void copy_async(T* to, const T* from) {
  self->copies.emplace_back([=] { *to = *from; });
}
inline void await_copies() {
  for (const auto& copy : std::exchange(self->copies, {})) copy();
}

// Runs body(block) on every thread of `blocks` blocks at once.
inline void launch_on_host(uint32_t blocks, const std::function<void(uint32_t)>& body) {
  std::vector<HostBlock> state(blocks);
  std::vector<std::thread> threads;
  for (uint32_t block = 0; block < blocks; ++block) {
    for (int index = 0; index < kThreads; ++index) {
      threads.emplace_back([&, block, index] {
        HostThread thread{&state[block], index, blocks};
        self = &thread;
        body(block);
      });
    }
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace dcl::gpu
