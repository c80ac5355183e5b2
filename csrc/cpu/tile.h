// A stretch of values in every member of a layer, and what a CPU thread does with it.
#pragma once

#include "cpu/rows.h"

// A namespace for each, or the linker could keep one instruction set's copy of a template for all.
namespace dcl::cpu::DCL_ISA {

constexpr int64_t kWideBytes = 16 << 10;

template <Dtype D>
using VectorOf = std::conditional_t<D == Dtype::float64, Doubles, Floats>;

// `bytes` of every member, from `at`, and what is known of their means.
template <Dtype D, Weighting W>
struct Tile {
  using Real = RealOf<D>;
  using V = VectorOf<D>;
  using F = Format<D, V>;
  using Word = typename F::Word;
  static constexpr bool kByLayer = W == Weighting::layer;
  static constexpr int kLanes = kVectorBytes / sizeof(Real), kParts = F::parts;
  static constexpr int64_t kBytes = kWideBytes / kParts, kVectors = kBytes / kVectorBytes;

  const Job& job;
  char* const* rows;
  const Real* weights;
  int members, alive = 0, heaviest = 0;
  int64_t at, bytes;
  V half[kVectors][kParts], weight[kVectors][kParts];

  DCL_INLINE Tile(const Job& job, uint32_t layer)
      : job(job),
        rows(job.rows_of(layer)),
        weights(kByLayer ? job.row_of<Real>(job.weights, layer) : nullptr),
        members(job.members) {
    for (int k = 0; k < members; ++k) {
      alive += takes_part(k);
      if (kByLayer && weights[k] > weights[heaviest]) heaviest = k;
    }
  }

  DCL_INLINE bool takes_part(int k) const {
    return kByLayer ? weights[k] > 0 : !job.is_excluded(k);
  }

  // Value i of the tile, in one of its arrays.
  static DCL_INLINE Real& value(V (*array)[kParts], int64_t i) {
    const int64_t word = i / kParts;
    return reinterpret_cast<Real*>(
        array)[kParts == 1 ? i : (word / kLanes * kParts + i % kParts) * kLanes + word % kLanes];
  }

  DCL_INLINE void gather(Real uniform_weight, Lookahead& ahead) {
    union Running {  // left uninitialised: the first group of rows starts them
      Running() {}
      Gather<W, V> of[kVectors][kParts];
    } sums;
    const char* anchor = rows[heaviest] + at;
    int seen = 0;
    const auto keep = [&](int k) { return takes_part(k); };
    in_groups(members, keep, [&](const int* group, auto size) DCL_LAMBDA {
      constexpr int kRows = decltype(size)::value;
      const bool first = seen == 0, last = (seen += kRows) == alive;
      const char* from[kRows];
      V shares[kRows];
      for (int r = 0; r < kRows; ++r) {
        from[r] = rows[group[r]] + at;
        shares[r] = splat<V>(kByLayer ? weights[group[r]] : uniform_weight);
      }
      in_vectors(bytes, [&](int64_t i, auto partial, int count) DCL_LAMBDA {
        ahead.advance<kRows * kVectorBytes / 2>();
        Word words[kRows];
        DCL_UNROLL
        for (int r = 0; r < kRows; ++r)
          words[r] = load<Word, partial>(from[r] + i * kVectorBytes, count);
        DCL_UNROLL
        for (int part = 0; part < kParts; ++part) {
          Gather<W, V> sum;
          if (!first) {
            sum = sums.of[i][part];
          } else if constexpr (kByLayer) {
            sum.start(F::decode(load<Word, partial>(anchor + i * kVectorBytes, count), part));
          }
          DCL_UNROLL
          for (int r = 0; r < kRows; ++r) sum.add(F::decode(words[r], part), shares[r]);
          if (last) {
            const Mean<V> mean = sum.mean();
            half[i][part] = mean.half;
            weight[i][part] = mean.weight;
          } else {
            sums.of[i][part] = sum;
          }
        }
      });
    });
  }

  DCL_INLINE void blend(uint32_t key, Lookahead& ahead) const {
    const Words keys = rounding_keys(key);
    const auto keep = [&](int k) { return takes_part(k) && job.beta_of<Real>(k) != 0; };
    in_groups(members, keep, [&](const int* group, auto size) DCL_LAMBDA {
      constexpr int kRows = decltype(size)::value;
      char* to[kRows];
      V betas[kRows];
      for (int r = 0; r < kRows; ++r) {
        to[r] = rows[group[r]] + at;
        betas[r] = splat<V>(job.beta_of<Real>(group[r]));
      }
      in_vectors(bytes, [&](int64_t i, auto partial, int count) DCL_LAMBDA {
        ahead.advance<kRows * kVectorBytes / 2>();
        const Words noise = mix32(keys + static_cast<uint32_t>(i * kLanes));
        const V mean[] = {half[i][0], half[i][kParts - 1]};
        // All loads come first: rows a multiple of 4 KB apart would stall behind each other's
        // stores.
        Word words[kRows];
        DCL_UNROLL
        for (int r = 0; r < kRows; ++r)
          words[r] = load<Word, partial>(to[r] + i * kVectorBytes, count);
        DCL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Word word = F::template blended<!kByLayer>(words[r], mean, betas[r], noise);
          store<partial>(to[r] + i * kVectorBytes, word, count);
        }
      });
    });
  }

  // The squared distance of the consensus from the layer's previous values.
  DCL_INLINE Real measure(const char* previous) const {
    V sum{};
    in_vectors(bytes, [&](int64_t i, auto partial, int count) DCL_LAMBDA {
      sum += F::squared_move(load<Word, partial>(previous + at + i * kVectorBytes, count), half[i]);
    });
    return sum_of_lanes(sum);
  }

  // Moves the previous values on, and copies them to the members.
  DCL_INLINE void extrapolate(char* previous, Real stretch, uint32_t key, Lookahead& ahead) const {
    const Words keys = rounding_keys(key);
    char* common = previous + at;
    in_vectors(bytes, [&](int64_t i, auto partial, int count) DCL_LAMBDA {
      const Word before = load<Word, partial>(common + i * kVectorBytes, count);
      const Words noise = mix32(keys + static_cast<uint32_t>(i * kLanes));
      store<partial>(common + i * kVectorBytes,
                     F::extrapolated(before, half[i], splat<V>(stretch), noise), count);
    });
    const auto keep = [&](int k) { return takes_part(k); };
    in_groups(members, keep, [&](const int* group, auto size) DCL_LAMBDA {
      constexpr int kRows = decltype(size)::value;
      char* to[kRows];
      for (int r = 0; r < kRows; ++r) to[r] = rows[group[r]] + at;
      in_vectors(bytes, [&](int64_t i, auto partial, int count) DCL_LAMBDA {
        ahead.advance<kRows * kVectorBytes / 2>();
        const Word word = load<Word, partial>(common + i * kVectorBytes, count);
        DCL_UNROLL
        for (int r = 0; r < kRows; ++r) store<partial>(to[r] + i * kVectorBytes, word, count);
      });
    });
  }

 private:
  DCL_INLINE Words rounding_keys(uint32_t key) const {
    return lane_numbers() + (key + static_cast<uint32_t>(at / 4));
  }
};

}  // namespace dcl::cpu::DCL_ISA
