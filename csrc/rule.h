// The arithmetic of an exchange, written once for CUDA threads (V is a scalar) and for CPU vectors.
//
// The consensus is carried as its half. The difference of two halves cannot overflow, so finite
// members give finite results however large they are, and a fused multiply-add makes it free.
#pragma once

#include <cmath>

#include "job.h"

namespace dcl {

constexpr double kEpsilon = 1e-18;

// The operations that differ between scalars and vectors; cpu/simd.h specialises it.
template <class V>
struct Math {
  using Scalar = V;
  using Bits = uint32_t;
  static constexpr bool fused = true;
  static DCL_INLINE V mul_add(V a, V b, V c) { return std::fma(a, b, c); }
  static DCL_INLINE V abs(V x) { return std::fabs(x); }
};

template <class V, class S>
DCL_INLINE V splat(S value) {
  return static_cast<typename Math<V>::Scalar>(value) - V{};
}

template <class V>
DCL_INLINE auto is_finite(V x) {
  return Math<V>::abs(x) < splat<V>(INFINITY);
}

// x / 2 - half
template <class V>
DCL_INLINE V half_gap(V x, V half) {
  return Math<V>::mul_add(x, splat<V>(0.5), -half);
}

// A member's weight in a layer. It is zero only for a member that is excluded, or not finite there.
// `uniform` has such weights when it extrapolates.
template <class Real>
DCL_INLINE Real layer_weight(const Job& job, int member, Real magnitude) {
  if (!is_finite(magnitude) || job.is_excluded(member)) return 0;
  return job.weighting == Weighting::layer ? 1 / (magnitude + Real(kEpsilon))
                                           : Real(job.uniform_weight);
}

template <class Real>
DCL_INLINE Real alpha_of(Real weight, Real total) {
  return weight > 0 ? weight / total : 0;
}

// Half the weighted mean of some members, and their total weight. Both are 0 for no members.
template <class V>
struct Mean {
  V half, weight;
};

// The mean of two sets of members. It starts from the heavier, so a huge value with almost no
// weight costs no precision.
template <class V>
DCL_INLINE Mean<V> merge(Mean<V> a, Mean<V> b) {
  const Mean<V> heavy = a.weight < b.weight ? b : a, light = a.weight < b.weight ? a : b;
  const V weight = a.weight + b.weight;
  return {heavy.half - alpha_of(light.weight, weight) * (heavy.half - light.half), weight};
}

// Gathers members into a Mean. Equal members give exactly their own value, whatever their number.
template <Weighting W, class V>
struct Gather;

// Sums differences from an anchor, which must be the heaviest member for the same reason as in
// `merge`. The caller leaves diverged members out.
template <class V>
struct Gather<Weighting::layer, V> {
  V anchor{}, gaps{}, total{};
  DCL_INLINE void start(V heaviest) { anchor = heaviest * splat<V>(0.5); }
  DCL_INLINE void add(V x, V weight) {
    gaps = Math<V>::mul_add(-weight, half_gap(x, anchor), gaps);
    total += weight;
  }
  DCL_INLINE V half(V weight) const { return anchor - gaps / weight; }
  DCL_INLINE Mean<V> mean() const { return {total > V{} ? half(total) : V{}, total}; }
};

// The same sum, anchored at each value's first finite member.
template <class V>
struct Gather<Weighting::uniform, V> : Gather<Weighting::layer, V> {
  DCL_INLINE void add(V x, V weight) {
    this->anchor = this->total > V{} ? this->anchor : x * splat<V>(0.5);
    Gather<Weighting::layer, V> next = *this;
    next.add(x, weight);
    this->gaps = is_finite(x) ? next.gaps : this->gaps;
    this->total = is_finite(x) ? next.total : this->total;
  }
};

// The heaviest member differs from value to value, so there is no anchor. Clamping the mean to the
// members' range keeps equal members exact instead.
template <class V>
struct Gather<Weighting::element, V> {
  V sum{}, total{}, low = splat<V>(INFINITY), high = splat<V>(-INFINITY);
  DCL_INLINE void add(V x, V) {
    const V weight = splat<V>(1) / (Math<V>::abs(x) + splat<V>(kEpsilon));
    sum = is_finite(x) ? Math<V>::mul_add(weight, x, sum) : sum;
    total = is_finite(x) ? total + weight : total;
    low = is_finite(x) ? lesser(x, low) : low;
    high = is_finite(x) ? greater(x, high) : high;
  }
  DCL_INLINE Mean<V> mean() const {
    const V clamped = lesser(greater(sum / total, low), high);
    return {total > V{} ? clamped * splat<V>(0.5) : V{}, total};
  }
};

// x + beta * (consensus - x)
template <class V>
DCL_INLINE V blend(V x, V half, V beta) {
  const V gap = half_gap(x, half);
  if constexpr (Math<V>::fused) {
    return Math<V>::mul_add(-(beta + beta), gap, x);
  } else {
    return (x - beta * gap) - beta * gap;  // the whole step could overflow on its own
  }
}

template <class Real>
constexpr Real kRounding = sizeof(Real) == 4 ? 0x1p-23 : 0x1p-52;

// How far a layer's members have moved from `previous`, and how much their consensus is stretched
// for it. Lengths are squared. `previous` is NaN until a first exchange, and so is `total` then.
template <class Real>
struct Stride {
  Real total, count, largest;  // over the members that have not diverged, in all processes
  Real usual;                  // what `largest` has lately been; 0 before the first move
  Real stretch;                // the gain less 1

  static DCL_INLINE Stride& of(const Job& job, uint32_t layer) {
    return static_cast<Stride*>(job.strides)[job.layers[layer].id];
  }

  DCL_INLINE void add(Real weight, Real move) {
    if (weight > 0) total += move, count += 1, largest = greater(move, largest);
  }

  // A move over ten times as long as usual is no training step: weights were loaded or edited.
  DCL_INLINE bool stepped() const { return moved() && largest <= 100 * reference(); }

  DCL_INLINE Real gain(Real consensus_move) const {
    return std::sqrt(total / count / consensus_move);
  }

  // Once for each exchange.
  DCL_INLINE void settle(Real consensus_move) {
    const Real found = gain(consensus_move);
    // Members that agree have a gain of 1 to rounding. Past 1024, the consensus has not moved, and
    // its direction is rounding error.
    const bool sound = found > 1 + (64 + count) * kRounding<Real> && found <= 1024;
    stretch = stepped() && sound ? found - 1 : 0;
    // It rises slowly, so that one edit does not pass the next off as a step.
    if (moved()) usual = stepped() ? greater(largest, usual / 4) : 4 * reference();
  }

 private:
  DCL_INLINE bool moved() const { return total > 0 && is_finite(total); }
  // With no history, a member is held against the others.
  DCL_INLINE Real reference() const {
    return usual > 0 ? usual : count > 1 ? (total - largest) / (count - 1) : largest;
  }
};

// consensus - previous
template <class V>
DCL_INLINE V consensus_move(V half, V previous) {
  return (half + half) - previous;
}

// previous + gain * (consensus - previous)
template <class V>
DCL_INLINE V stretched(V half, V previous, V stretch) {
  const V consensus = half + half;
  return stretch > V{} ? Math<V>::mul_add(stretch, consensus_move(half, previous), consensus)
                       : consensus;
}

// One layer's part of Job::sums, for the actions other than the plain exchange.
template <Weighting W, class Real>
class Sums {
 public:
  DCL_INLINE Sums(const Job& job, uint32_t layer) : final_(job.action == Action::consensus) {
    if (!job.sums) return;
    Real* all = static_cast<Real*>(job.sums);
    values_ = all + job.layers[layer].begin;
    if (final_) return;
    weights_ = all + job.layers[job.layer_count].begin + (kByLayer ? layer : values_ - all);
    if (kByLayer && job.action == Action::adopt) total_ = *weights_;
  }

  DCL_INLINE void put(int64_t i, Mean<Real> mean) const {
    if (final_) {
      values_[i] = mean.weight > 0 ? 2 * mean.half : Real(NAN);
      return;
    }
    values_[i] = mean.half * mean.weight;
    if (!kByLayer) weights_[i] = mean.weight;
  }

  // Once for each layer. Apart from `put`, so that a loop of those is vectorised.
  DCL_INLINE void put_total(Real weight) const {
    if (kByLayer && !final_) *weights_ = weight;
  }

  // Half the consensus over all processes. NaN where no member is finite, so none is written.
  DCL_INLINE Real half(int64_t i) const { return values_[i] / (kByLayer ? total_ : weights_[i]); }

 private:
  static constexpr bool kByLayer = W == Weighting::layer;
  Real *values_ = nullptr, *weights_ = nullptr, total_ = 0;
  bool final_;
};

}  // namespace dcl
