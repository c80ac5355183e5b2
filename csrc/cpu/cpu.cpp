#include "cpu/cpu.h"

#include <algorithm>
#include <stdexcept>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace dcl::cpu {

// cpu/kernel.cpp, compiled once for each.
namespace baseline {
void work(const Job&, int, int);
}
namespace avx2 {
void work(const Job&, int, int);
}
namespace avx512 {
void work(const Job&, int, int);
}

namespace {

std::vector<std::pair<std::string, Worker>> workers() {
  std::vector<std::pair<std::string, Worker>> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("avx512", avx512::work);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.emplace_back("avx2", avx2::work);
  }
#endif
#if defined(__aarch64__)
  found.emplace_back("neon", baseline::work);
#else
  found.emplace_back("baseline", baseline::work);
#endif
  return found;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : workers()) names.push_back(entry.first);
  return names;
}

Worker worker(const std::string& instruction_set) {
  for (const auto& entry : workers()) {
    if (entry.first == instruction_set) return entry.second;
  }
  throw std::invalid_argument("this processor or build has no '" + instruction_set + "' kernel");
}

Grain grain(int members, int64_t item_bytes, bool extrapolate) {
  // A split layer is one item, whose segments are divided among all threads.
  constexpr int64_t kUnlimited = int64_t{1} << 60;
  Grain grain{};
  grain.whole = item_bytes < 0 ? 512 << 10 : item_bytes;
  grain.packs = true;
  grain.layer_cost = members * 256;
  grain.segment_row = std::clamp<int64_t>(grain.whole / 8 / members / 4096, 1, 4) * 4096;
  if (extrapolate) grain.whole = std::min(grain.whole, members * kMeanRunBytes);
  grain.cached = grain.max_units = grain.sum_item = grain.blend_row = kUnlimited;
  return grain;
}

void run(const Job& job, Worker worker, int threads) {
  if (threads <= 1) {
    worker(job, 0, 1);
  } else {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
    worker(job, omp_get_thread_num(), omp_get_num_threads());
#else
    std::vector<std::thread> team;
    for (int i = 1; i < threads; ++i) team.emplace_back(worker, std::cref(job), i, threads);
    worker(job, 0, threads);
    for (std::thread& thread : team) thread.join();
#endif
  }
  std::fill_n(job.counters, job.counter_count, 0);
  if (job.advance) ++*job.round;
}

void yield() { std::this_thread::yield(); }

}  // namespace dcl::cpu
