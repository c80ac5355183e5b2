// What a kernel is given: the plan's tables and the arguments of one run. Plain data only, because
// the CPU kernels (one per instruction set) and the CUDA kernel all read it.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define DCL_INLINE __host__ __device__ __forceinline__
#define DCL_UNROLL _Pragma("unroll")
#define DCL_LAMBDA
#else
// Always inlined: an out-of-line copy built for AVX-512 could be linked into the baseline kernel.
#define DCL_INLINE inline __attribute__((always_inline))
#define DCL_LAMBDA __attribute__((always_inline))
#ifndef DCL_UNROLL
#define DCL_UNROLL _Pragma("GCC unroll 16")
#endif
#endif

namespace dcl {

enum class Dtype : uint8_t { float32, float64, bfloat16, float16 };
enum class Weighting : uint8_t { layer, element, uniform };

// What happens to the values once the weights are known.
enum class Action : uint8_t {
  none,       // nothing: the run only publishes weights and alpha
  blend,      // the exchange
  consensus,  // write the consensus to `sums`
  share,      // write this process's weighted sums and weights to `sums`, ready for an all-reduce
  adopt,      // blend toward the consensus that the all-reduced `sums` hold
};

DCL_INLINE constexpr int value_bytes(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

constexpr int kPackBytes = 16;
// The most of a row for which a CPU thread holds the members' mean move.
constexpr int64_t kMeanRunBytes = 32 << 10;

struct Layer {
  int64_t begin;     // position in `sums`; the next layer's `begin` gives the size
  uint32_t id;       // row in `weights` and `alpha`, and part of the rounding key
  uint32_t aligned;  // every member starts on a kPackBytes boundary
};

// A layer too large for one worker. Each member's values are summed in `segments` pieces, and a
// (segment, member) pair is a unit. Units have fixed slots, so no result depends on who ran what.
struct Split {
  int64_t slot;     // first of the layer's partial sums; see Partials
  int64_t segment;  // values in a segment
  uint32_t segments;
  uint32_t sum_items, measure_items;
};

enum class Kind : uint32_t {
  whole,    // layers [begin, end), each summed and blended by one worker
  sum,      // units [begin, end) of a split layer
  measure,  // for extrapolation, how far the consensus of values [begin, end) has moved
  blend,    // values [begin, end) of a split layer
};

// An item waits for its layer's items of the kinds above its own, which all come earlier.
struct Item {
  int64_t begin, end;
  uint32_t layer, split;
  Kind kind;
  uint32_t piece;  // a measure item's number in its layer
};

// Indices into Job::counters, which are all zero between runs. A split's counter counts its
// finished sums (items on a GPU, segments on a CPU), and goes up once more when its weights are
// published. It then counts the measured pieces and the settled gain in the same way.
constexpr uint32_t kTicket = 0, kExits = 1, kFirstSplit = 2;

struct Job {
  const Layer* layers;
  const Split* splits;
  const Item* items;
  char* const* rows;      // [layer][member] addresses
  char* const* previous;  // [layer] the members' common values after the last exchange
  void* partials;
  uint32_t* counters;
  uint32_t layer_count, item_count, counter_count;
  uint32_t whole_count;  // the whole items come first
  int64_t whole_size;    // a layer of more values is split
  int members;
  Dtype dtype;
  Weighting weighting;
  bool weigh;  // compute `weights` in this run, rather than use those of an earlier one
  bool extrapolate;

  // These arrays hold the arithmetic type: double for float64 layers, else float.
  void* weights;  // [id][member]: 1 / (magnitude + epsilon), or 0 if it is left out
  void* alpha;    // [id][member]
  void* moves;    // [id][member]: the squared distance from `previous`
  void* strides;  // [id]: a Stride
  void* betas;    // [member], or null for `beta`; in device memory, so that graph replays follow
  void* sums;     // a sum per value, then (share, adopt) a weight per layer or per value
  // [member], or null for none: members that are neither gathered nor written.
  const bool* excluded;

  Action action;
  double beta;
  float narrow_beta;      // the same; converting it on a GPU would take a register
  double uniform_weight;  // below 1 / K over all processes, so that no sum overflows
  uint64_t seed;
  uint64_t* round;  // exchanges so far; in device memory, so that graph replays differ
  bool advance;     // this run is the last of its exchange

  DCL_INLINE int64_t size(uint32_t layer) const {
    return layers[layer + 1].begin - layers[layer].begin;
  }
  DCL_INLINE char* const* rows_of(uint32_t layer) const { return rows + int64_t{layer} * members; }
  template <class Real>
  DCL_INLINE Real* row_of(void* table, uint32_t layer) const {
    return static_cast<Real*>(table) + int64_t{layers[layer].id} * members;
  }
  template <class Real>
  DCL_INLINE Real beta_of(int member) const {
    if (betas) return static_cast<const Real*>(betas)[member];
    return sizeof(Real) == 4 ? narrow_beta : Real(beta);
  }
  DCL_INLINE bool is_excluded(int member) const { return excluded && excluded[member]; }
  DCL_INLINE void set_beta(double value) { beta = value, narrow_beta = float(value); }
  DCL_INLINE bool writes() const { return action == Action::blend || action == Action::adopt; }
};

// Where a layer's sums go, member by member and then segment by segment. The last two are for
// extrapolation; `pieces` has the squared move of the members' mean, by segment or measure item.
template <class Real>
struct Partials {
  Real *magnitudes, *moves, *pieces;

  static DCL_INLINE Partials of(const Job& job, const Split& split) {
    Real* first = static_cast<Real*>(job.partials) + split.slot;
    const int64_t units = job.weigh ? int64_t{split.segments} * job.members : 0;
    return {first, first + units, first + (job.extrapolate ? 2 * units : 0)};
  }
};

template <class T>
DCL_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DCL_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
DCL_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace dcl
