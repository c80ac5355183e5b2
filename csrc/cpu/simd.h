// The widest vectors that this translation unit's compiler flags allow.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "format.h"

namespace dcl {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));

template <class V, class S>
struct VectorMath {
  using Scalar = S;
  using Bits = Words;
#if defined(__AVX2__) || defined(__aarch64__)
  static constexpr bool fused = true;
#else
  static constexpr bool fused = false;
#endif

  static DCL_INLINE V mul_add(V a, V b, V c) {
#if defined(__AVX512F__)
    if constexpr (sizeof(S) == 4) return _mm512_fmadd_ps(a, b, c);
    if constexpr (sizeof(S) == 8) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
    if constexpr (sizeof(S) == 4) return _mm256_fmadd_ps(a, b, c);
    if constexpr (sizeof(S) == 8) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
    if constexpr (sizeof(S) == 4) return vfmaq_f32(c, a, b);
    if constexpr (sizeof(S) == 8) return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
  }
  static DCL_INLINE V abs(V x) { return bit_cast<V>(bit_cast<Words>(x) & ~bit_cast<Words>(-V{})); }
};

template <>
struct Math<Floats> : VectorMath<Floats, float> {};
template <>
struct Math<Doubles> : VectorMath<Doubles, double> {};

// With `Partial`, only the first `bytes` (1 to kVectorBytes) are touched, and the rest read as
// zero.
template <class V, bool Partial>
DCL_INLINE V load(const char* from, [[maybe_unused]] int64_t bytes) {
#if defined(__AVX512F__)
  if constexpr (Partial) return bit_cast<V>(_mm512_maskz_loadu_epi8(~0ull >> (64 - bytes), from));
#endif
  V vector{};
  memcpy(&vector, from, Partial ? bytes : kVectorBytes);
#if defined(__AVX2__)
  asm("" : "+v"(vector));  // or the compiler reads memory again for each use
#endif
  return vector;
}

template <bool Partial, class V>
DCL_INLINE void store(char* to, V vector, [[maybe_unused]] int64_t bytes) {
#if defined(__AVX512F__)
  if constexpr (Partial) {
    return _mm512_mask_storeu_epi8(to, ~0ull >> (64 - bytes), bit_cast<__m512i>(vector));
  }
#endif
  memcpy(to, &vector, Partial ? bytes : kVectorBytes);
}

template <class V>
DCL_INLINE auto sum_of_lanes(V vector) {
  // Folded to 16 bytes first, which takes whole-vector instructions rather than one a lane.
  using S = typename Math<V>::Scalar;
  typedef S Part __attribute__((vector_size(16)));
  Part parts[kVectorBytes / 16];
  memcpy(parts, &vector, sizeof parts);
  DCL_UNROLL
  for (int i = 1; i < kVectorBytes / 16; ++i) parts[0] += parts[i];
  if constexpr (sizeof(S) == 4) return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
  return parts[0][0] + parts[0][1];
}

DCL_INLINE Words lane_numbers() {
  Words lanes{};
  DCL_UNROLL
  for (int lane = 0; lane < kVectorBytes / 4; ++lane) lanes[lane] = lane;
  return lanes;
}

}  // namespace dcl
