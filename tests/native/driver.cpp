// Runs cases from standard input through a CPU kernel, or through the CUDA kernel's source on host
// threads, and writes the results to standard output. sanitized.py builds it and speaks to it.
//
// A case is a line of text (see Case) and then the values, layer by layer and member by member.
// To extrapolate, each layer's previous values follow its members'.
// The answer is the values in the same order, then alpha, then the consensus if it was asked for.
#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>

#include "cpu/cpu.h"
#include "host_primitives.h"
// The kernel is written against the primitives above.
#include "cuda/kernel.cuh"

namespace dcl {
namespace {

template <Dtype D, Weighting W, bool E>
struct OnHost {
  static void run(const Job& job, int blocks) {
    const gpu::Shape shape(job.members);
    std::vector<gpu::Shared<D>> shared(blocks);
    gpu::launch_on_host(
        blocks, [&](uint32_t block) { gpu::Block<D, W, E>{job, shape, shared[block]}.run(); });
  }
};

// Memory that starts `shift` bytes after a 64-byte boundary. AddressSanitizer reports any access
// past its end, or (to the nearest 8 bytes) before its start.
class Memory {
 public:
  explicit Memory(size_t size, size_t shift = 0) : size_(size), shift_(shift) {
    if (posix_memalign(&base_, 64, shift + size)) std::abort();
    ASAN_POISON_MEMORY_REGION(base_, shift);
  }
  Memory(const Memory&) = delete;
  ~Memory() { std::free(base_); }
  char* data() const { return static_cast<char*>(base_) + shift_; }
  void read() const { std::cin.read(data(), size_); }
  void write() const { std::cout.write(data(), size_); }

 private:
  void* base_;
  size_t size_, shift_;
};

struct Case {
  std::string engine;  // an instruction set, or "cuda"
  std::string mode;    // "blend", "consensus", or "ranks": weigh, share and adopt in three runs
  int dtype, weighting, members, layers, workers, repeats;
  int64_t item_bytes, lag_bytes;
  bool extrapolate;
  int beta_count;      // 1, or the members; that many betas follow
  int excluded_count;  // that many members' indices follow the betas
};

void run(const Case& c) {
  const auto dtype = static_cast<Dtype>(c.dtype);
  const size_t bytes = value_bytes(dtype), real = std::max<size_t>(4, bytes);
  std::vector<double> betas(c.beta_count);
  for (double& beta : betas) std::cin >> beta;
  std::vector<float> narrow_betas(betas.begin(), betas.end());
  const auto excluded = std::make_unique<bool[]>(c.members);
  for (int i = 0, member; i < c.excluded_count && std::cin >> member; ++i) excluded[member] = true;
  std::vector<Span> spans;
  std::vector<std::unique_ptr<Memory>> rows;
  std::vector<uintptr_t> bases, previous;
  int64_t total = 0;
  for (int layer = 0; layer < c.layers; ++layer) {
    int64_t size, shift;
    std::cin >> size;
    spans.push_back({layer, 0, size, layer});
    total += size;
    for (int k = 0; k < c.members + c.extrapolate && std::cin >> shift; ++k) {
      rows.push_back(std::make_unique<Memory>(size * bytes, shift * bytes));
      (k < c.members ? bases : previous)
          .push_back(reinterpret_cast<uintptr_t>(rows.back()->data()));
    }
  }
  std::cin.ignore();
  for (const auto& row : rows) row->read();

  const bool cuda = c.engine == "cuda", by_layer = c.weighting == 0 || c.extrapolate;
  const Memory weights(real * c.layers * c.members), alpha(real * c.layers * c.members);
  const Memory moves(real * c.layers * c.members), strides(real * c.layers * 5);
  memset(strides.data(), 0, real * c.layers * 5);
  const Memory sums(real * (total + (c.mode != "ranks" ? 0 : by_layer ? c.layers : total)));
  uint64_t round = 0;
  const auto launch = [&](bool weigh, std::initializer_list<Action> actions) {
    const Plan plan(dtype, static_cast<Weighting>(c.weighting), weigh, c.members, bases, previous,
                    spans,
                    cuda ? gpu::grain(c.members, c.workers, c.item_bytes, c.lag_bytes)
                         : cpu::grain(c.members, c.item_bytes, c.extrapolate));
    const Memory workspace(plan.workspace_bytes());
    plan.write_tables(workspace.data());
    Job job = plan.job(workspace.data());
    job.weights = weights.data();
    job.alpha = alpha.data();
    job.moves = moves.data();
    job.strides = strides.data();
    job.sums = sums.data();
    job.excluded = c.excluded_count ? excluded.get() : nullptr;
    job.round = &round;
    job.advance = true;
    job.set_beta(betas[0]);
    if (c.beta_count > 1)
      job.betas = real == 8 ? static_cast<void*>(betas.data()) : narrow_betas.data();
    job.uniform_weight = 0.5;
    while (job.uniform_weight * c.members >= 1) job.uniform_weight /= 2;
    for (int repeat = 0; repeat < c.repeats; ++repeat) {
      for (const Action action : actions) {
        job.action = action;
        cuda ? dispatch<OnHost>(job, c.workers) : cpu::run(job, cpu::worker(c.engine), c.workers);
      }
    }
  };
  if (c.mode == "ranks") {
    launch(true, {Action::none});
    launch(false, {Action::share, Action::adopt});
  } else {
    launch(true, {c.mode == "blend" ? Action::blend : Action::consensus});
  }

  for (const auto& row : rows) row->write();
  if (c.weighting == 0) alpha.write();
  if (c.mode == "consensus") sums.write();
  std::cout.flush();
}

}  // namespace
}  // namespace dcl

int main() {
  std::ios::sync_with_stdio(false);
  dcl::Case c;
  while (std::cin >> c.engine >> c.mode >> c.dtype >> c.weighting >> c.members >> c.layers >>
         c.workers >> c.repeats >> c.item_bytes >> c.lag_bytes >> c.extrapolate >> c.beta_count >>
         c.excluded_count) {
    dcl::run(c);
  }
}
