// Moves a thread's 16 bytes of a row, whatever the row's alignment and wherever it ends.
// Include the primitives first.
#pragma once

#include "format.h"

namespace dcl::gpu {

template <Dtype D>
struct alignas(kPackBytes) Pack {
  using F = Format<D, RealOf<D>>;
  using Word = typename F::Word;
  static constexpr int kWords = kPackBytes / sizeof(Word), kValues = kWords * F::parts;
  Word words[kWords];
};

// Where a pack's words lie in a piece of a row. A dense place is one aligned 16-byte access.
template <Dtype D>
struct Place {
  using P = Pack<D>;
  using Word = typename P::Word;
  static constexpr int kParts = P::F::parts;

  int first;  // index of the first value
  int step;  // values from one word to the next
  int room;       // values from `first` to the end of the work
  bool dense;

  DCL_DEVICE Place(int first, int step, int end, bool aligned)
      : first(first),
        step(step),
        room(end - first),
        dense(aligned && room >= P::kValues) {}

  DCL_DEVICE bool has(int word, int part = 0) const { return word * step + part < room; }
  DCL_DEVICE int index(int word, int part = 0) const { return first + (word * step + part); }

  template <class T>
  DCL_DEVICE T* at(char* row, int word = 0, int part = 0) const {
    char* start = global(row) + static_cast<uint32_t>(first * P::F::bytes);
    return reinterpret_cast<T*>(start + (word * step + part) * P::F::bytes);
  }

  // Values past the end read as zero.
  DCL_DEVICE P load(char* row) const {
    if (dense) return *at<P>(row);
    P pack{};
    DCL_UNROLL
    for (int w = 0; w < P::kWords; ++w) {
      if constexpr (kParts == 1) {
        if (has(w)) pack.words[w] = *at<Word>(row, w);
      } else {
        if (has(w)) pack.words[w] = *at<uint16_t>(row, w);
        if (has(w, 1)) pack.words[w] |= Word{*at<uint16_t>(row, w, 1)} << 16;
      }
    }
    return pack;
  }

  // Starts a load into shared memory; await_copies() ends it.
  DCL_DEVICE void fetch(P& to, char* row) const {
    if (dense) {
      copy_async(&to, at<P>(row));
    } else if (kParts == 1 && has(P::kWords - 1)) {
      DCL_UNROLL
      for (int w = 0; w < P::kWords; ++w) copy_async(to.words + w, at<Word>(row, w));
    } else {
      to = load(row);
    }
  }

  DCL_DEVICE void store(char* row, const P& pack) const {
    if (dense) {
      store_last(at<P>(row), pack);
      return;
    }
    DCL_UNROLL
    for (int w = 0; w < P::kWords; ++w) {
      if constexpr (kParts == 1) {
        if (has(w)) *at<Word>(row, w) = pack.words[w];
      } else {
        if (has(w)) *at<uint16_t>(row, w) = static_cast<uint16_t>(pack.words[w]);
        if (has(w, 1)) *at<uint16_t>(row, w, 1) = static_cast<uint16_t>(pack.words[w] >> 16);
      }
    }
  }
};

}  // namespace dcl::gpu
