// How values are stored. Memory is handled in words: one float32 or float64 value, or two 16-bit
// values, which are computed in float32 and rounded stochastically on the way back.
#pragma once

#include <cstring>
#include <type_traits>

#include "rule.h"

namespace dcl {

template <class To, class From>
DCL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The finalisers of SplitMix64 and MurmurHash3.
DCL_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}
template <class Bits>
DCL_INLINE Bits mix32(Bits x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Word i of a layer is rounded with the bits mix32(key + i), the same for every member.
DCL_INLINE uint32_t rounding_key(const Job& job, uint32_t layer) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15u;
  const uint64_t exchange = mix64(mix64(job.seed + kOdd) + *job.round);
  return static_cast<uint32_t>(mix64(exchange + kOdd * job.layers[layer].id));
}

// V is the arithmetic type: a scalar or a vector of them.
template <Dtype D, class V>
struct Format {
  using Bits = typename Math<V>::Bits;
  static constexpr int bytes = value_bytes(D);
  static constexpr int parts = bytes == 2 ? 2 : 1;
  using Word = std::conditional_t<parts == 2, Bits, V>;

  static DCL_INLINE V decode(Word word, int part) {
    if constexpr (parts == 1) {
      return word;
    } else if constexpr (D == Dtype::bfloat16) {
      return bit_cast<V>(part ? word & kHigh : word << 16);
    } else {
      return decode_half(part ? word >> 16 : word);
    }
  }

  // Blends a word toward `half` (one per part). With `Masked`, NaN and Inf keep their bits.
  template <bool Masked>
  static DCL_INLINE Word blended(Word word, const V* half, V beta, Bits noise) {
    return mapped<Masked>(word, noise,
                          [&](V x, int part) DCL_LAMBDA { return blend(x, half[part], beta); });
  }

  // The squared distance of a word's consensus from its previous values.
  static DCL_INLINE V squared_move(Word previous, const V* half) {
    V sum{};
    DCL_UNROLL
    for (int part = 0; part < parts; ++part) {
      const V move = consensus_move(half[part], decode(previous, part));
      sum = Math<V>::mul_add(move, move, sum);
    }
    return sum;
  }

  // The word that all members take when they extrapolate.
  static DCL_INLINE Word extrapolated(Word previous, const V* half, V stretch, Bits noise) {
    return mapped<false>(previous, noise, [&](V x, int part) DCL_LAMBDA {
      const V y = stretched(half[part], x, stretch);
      // Unlike a blend, it can pass the largest value.
      if constexpr (D == Dtype::float16)
        return lesser(greater(y, splat<V>(-65504)), splat<V>(65504));
      return y;
    });
  }

 private:
  static constexpr uint32_t kHigh = 0xffff0000u, kSign = 0x80000000u;
  static constexpr uint32_t kRebias = (127u - 15u) << 23, kExponentOne = 1u << 23;
  static constexpr float kSmallestNormalHalf = 0x1p-14f;

  template <bool Masked, class Map>
  static DCL_INLINE Word mapped(Word word, [[maybe_unused]] Bits noise, Map map) {
    Word out[parts];
    DCL_UNROLL
    for (int part = 0; part < parts; ++part) {
      const V x = decode(word, part), y = map(x, part);
      Word kept = word;
      if constexpr (parts == 1) {
        out[part] = y;
      } else {
        out[part] = encode(y, part ? noise >> 16 : noise & ~kHigh);
        kept = part ? word : word << 16;
      }
      if constexpr (Masked) out[part] = is_finite(x) ? out[part] : kept;
    }
    if constexpr (parts == 1) {
      return out[0];
    } else {
      return (out[0] >> 16) | (out[1] & kHigh);
    }
  }

  // Adding 16 random bits below the last kept one and cutting them off rounds up as often as the
  // cut part is large. The 16-bit result is in the upper half; the lower half is junk.
  static DCL_INLINE Bits encode(V y, Bits noise) {
    if constexpr (D == Dtype::bfloat16) {
      return bit_cast<Bits>(y) + noise;
    } else {
      // Subnormals are spaced like the lowest normal binade, so they are rounded there.
      const V size = Math<V>::abs(y), smallest = splat<V>(kSmallestNormalHalf);
      const Bits code =
          size < smallest ? bit_cast<Bits>(size + smallest) - kExponentOne : bit_cast<Bits>(size);
      return (((code - kRebias) << 3) + noise) | (bit_cast<Bits>(y) & kSign);
    }
  }

  // The float16 in the lower half of `code`.
  static DCL_INLINE V decode_half(Bits code) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(code)));
    return value;
#else
    const Bits exponent = code & 0x7c00u, normal = ((code & 0x7fffu) << 13) + kRebias;
    const V subnormal = bit_cast<V>(normal + kExponentOne) - kSmallestNormalHalf;
    const Bits large = exponent == 0x7c00u ? normal + kRebias : normal;
    const Bits size = exponent == 0u ? bit_cast<Bits>(subnormal) : large;
    return bit_cast<V>(size | ((code << 16) & kSign));
#endif
  }
};

template <Dtype D>
using RealOf = std::conditional_t<D == Dtype::float64, double, float>;

// Calls Kernel<dtype, weighting, extrapolates>::run(job, args...) for the job. A gain belongs to a
// whole layer, so extrapolation always runs as `layer` does, with weights from `layer_weight`.
template <template <Dtype, Weighting, bool> class Kernel, Dtype D, class... Args>
static auto dispatch_weighting(const Job& job, Args... args) {
  using W = Weighting;
  if (job.extrapolate) return Kernel<D, W::layer, true>::run(job, args...);
  if (job.weighting == W::layer) return Kernel<D, W::layer, false>::run(job, args...);
  if (job.weighting == W::element) return Kernel<D, W::element, false>::run(job, args...);
  return Kernel<D, W::uniform, false>::run(job, args...);
}

template <template <Dtype, Weighting, bool> class Kernel, class... Args>
static auto dispatch(const Job& job, Args... args) {
  switch (job.dtype) {
    case Dtype::float32:
      return dispatch_weighting<Kernel, Dtype::float32>(job, args...);
    case Dtype::float64:
      return dispatch_weighting<Kernel, Dtype::float64>(job, args...);
    case Dtype::bfloat16:
      return dispatch_weighting<Kernel, Dtype::bfloat16>(job, args...);
    default:
      return dispatch_weighting<Kernel, Dtype::float16>(job, args...);
  }
}

}  // namespace dcl
