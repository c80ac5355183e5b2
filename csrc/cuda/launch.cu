#include "cuda/launch.h"

#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/primitives.cuh"
// The kernel is written against the primitives above.
#include "cuda/kernel.cuh"

namespace dcl::gpu {
namespace {

// Two blocks a multiprocessor allow 128 registers a thread, of which a strip takes 32. While they
// blend, 64 KB are on their way.
template <Dtype D, Weighting W, bool E>
__global__ void __launch_bounds__(kThreads, 2)
    exchange_kernel(const __grid_constant__ Job job, const __grid_constant__ Shape shape) {
  __shared__ Shared<D> shared;
  Block<D, W, E>{job, shape, shared}.run();
}

template <Dtype D, Weighting W, bool E>
struct Entry {
  static const void* run(const Job&) {
    return reinterpret_cast<const void*>(exchange_kernel<D, W, E>);
  }
};

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it is not reported again by the next call
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

}  // namespace

std::string unavailable(int device) {
  try {
    check(cudaSetDevice(device));
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, dispatch<Entry>(Job{})));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

int resident_blocks(const Job& job, int device) {
  check(cudaSetDevice(device));
  int multiprocessors, each;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, dispatch<Entry>(job), kThreads, 0));
  return multiprocessors * each;
}

void launch(const Job& job, int device, uintptr_t stream, int blocks) {
  check(cudaSetDevice(device));
  Shape shape(job.members);
  void* arguments[] = {const_cast<Job*>(&job), &shape};
  const auto grid =
      greater(1u, lesser(static_cast<uint32_t>(blocks), job.layer_count + job.item_count));
  check(cudaLaunchKernel(dispatch<Entry>(job), grid, kThreads, arguments, 0,
                         reinterpret_cast<cudaStream_t>(stream)));
}

}  // namespace dcl::gpu
