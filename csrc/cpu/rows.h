// How a CPU thread walks over K rows: a few side by side, a vector at a time, with the next tile
// fetched meanwhile.
#pragma once

#include "cpu/simd.h"

namespace dcl::cpu {

constexpr int kGroup = 4;  // rows read side by side: more than one keeps more of memory busy

// Calls use(members, count) on groups of the members that `keep` accepts. The count is a constant.
template <class Keep, class Use>
DCL_INLINE void in_groups(int members, Keep keep, Use use) {
  int group[kGroup], count = 0;
  for (int k = 0; k < members; ++k) {
    if (keep(k)) group[count++] = k;
    if (count == kGroup) use(group, std::integral_constant<int, kGroup>{}), count = 0;
  }
  int done = 0;
  for (; done + 2 <= count; done += 2) use(group + done, std::integral_constant<int, 2>{});
  if (done < count) use(group + done, std::integral_constant<int, 1>{});
}

// Calls use(index, partial, bytes) for each vector of a run; `partial` is a constant.
template <class Use>
DCL_INLINE void in_vectors(int64_t bytes, Use use) {
  const int64_t full = bytes / kVectorBytes;
  for (int64_t i = 0; i < full; ++i) use(i, std::false_type{}, kVectorBytes);
  if (bytes % kVectorBytes) use(full, std::true_type{}, bytes % kVectorBytes);
}

// Prefetches one tile, a little at each call. It goes row by row: memory is faster at one long run
// than at many short ones.
class Lookahead {
 public:
  Lookahead() = default;
  DCL_INLINE Lookahead(char* const* rows, int members, int64_t offset, int64_t bytes)
      : next_(rows), end_(rows + members), offset_(offset), bytes_(bytes) {}

  template <int Bytes>
  DCL_INLINE void advance() {
    if (left_ <= 0) {
      if (next_ == end_) return;
      at_ = *next_++ + offset_;
      left_ = bytes_;
    }
    DCL_UNROLL
    for (int i = 0; i < Bytes; i += kLine) __builtin_prefetch(at_ + i, 0, 2);
    at_ += Bytes;
    left_ -= Bytes;
  }

 private:
  static constexpr int kLine = 64;
  char *const *next_ = nullptr, *const *end_ = nullptr;
  int64_t offset_ = 0, bytes_ = 0, left_ = 0;
  const char* at_ = nullptr;
};

}  // namespace dcl::cpu
