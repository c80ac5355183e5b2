// The first pass over a layer, which gives its members' weights. Include the primitives first.
#pragma once

#include "cuda/team.cuh"

namespace dcl::gpu {

template <Dtype D, bool Extrapolates>
class Weigher : Team<D> {
  using Real = RealOf<D>;
  using P = Pack<D>;
  using F = typename P::F;
  using Team<D>::job, Team<D>::lane, Team<D>::warp;

 public:
  DCL_DEVICE Weigher(const Team<D>& team, uint32_t layer) : Team<D>(team), layer_(layer) {}

  // The block that completes the layer publishes its weights and alpha.
  DCL_DEVICE void run(const Item& item) const {
    const bool whole = item.kind == Kind::whole, aligned = job.layers[layer_].aligned;
    const int64_t size = job.size(layer_);
    const Split split = whole ? Split{0, size, 1, 1, 0} : job.splits[item.split];
    const auto partials = Partials<Real>::of(job, split);
    const Lanes lanes = Lanes::loading((lesser(size, split.segment) / P::kValues) << Extrapolates);
    const auto first = static_cast<uint32_t>(whole ? 0 : item.begin);
    const auto end = static_cast<uint32_t>(whole ? job.members : item.end);
    lanes.each(first, end, [&](uint32_t unit, bool exists) {
      const uint32_t segment = unit / job.members, k = unit % job.members;
      const int64_t begin = segment * split.segment;
      const auto length = static_cast<int>(exists ? lesser(split.segment, size - begin) : 0);
      char* previous = Extrapolates ? job.previous[layer_] + begin * F::bytes : nullptr;
      const Sizes sum =
          sizes(job.rows_of(layer_)[k] + begin * F::bytes, previous, length, aligned, lanes);
      if (!exists || lanes.lane() != 0) return;
      if (whole) return publish(k, sum);
      partials.magnitudes[k * split.segments + segment] = sum.magnitude;
      if constexpr (Extrapolates) partials.moves[k * split.segments + segment] = sum.move;
    });
    uint32_t* done = job.counters + kFirstSplit + item.split;
    if (!whole) {
      if (this->draw([&] { return increment_acq_rel(*done); }) + 1 < split.sum_items) return;
      add_up(partials, split.segments);
    }
    block_barrier();  // all weights are written
    // Thread 0 writes the stride, so its release below covers that.
    if (Extrapolates && warp() == 0) publish_moves();
    if (!whole && thread_index() == 0) increment_acq_rel(*done);
    if (warp() != kWarps - 1) return;
    const Real total = Lanes::warp().total(weights(), job.members);
    Real* alpha = job.template row_of<Real>(job.alpha, layer_);
    for (int k = lane(); k < job.members; k += kWarp) alpha[k] = alpha_of(weights()[k], total);
  }

 private:
  // Sums of absolute values, and of squared distances from `previous`.
  struct Sizes {
    Real magnitude, move;

    DCL_DEVICE void add(const P& pack, [[maybe_unused]] const P& before) {
      Sizes own{};
      DCL_UNROLL
      for (int i = 0; i < P::kValues; ++i) {
        const Real x = F::decode(pack.words[i / F::parts], i % F::parts);
        own.magnitude = i ? own.magnitude + Math<Real>::abs(x) : Math<Real>::abs(x);
        if constexpr (Extrapolates) {
          const Real step = x - F::decode(before.words[i / F::parts], i % F::parts);
          own.move = Math<Real>::mul_add(step, step, own.move);
        }
      }
      magnitude += own.magnitude, move += own.move;
    }
  };

  DCL_DEVICE Real* weights() const { return job.template row_of<Real>(job.weights, layer_); }
  DCL_DEVICE Real* moves() const { return job.template row_of<Real>(job.moves, layer_); }

  // Of `end` values of a row. The order of the additions does not depend on its alignment.
  static DCL_DEVICE Sizes sizes(char* row, char* previous, int end, bool aligned, Lanes lanes) {
    constexpr int kPacks = Extrapolates ? kSlots / 2 : kSlots;
    int at = lanes.lane() * P::kValues;
    Sizes sum{};
    // `count` packs from `at` on, `step` packs apart, all in flight before the first is used.
    const auto dense = [&](int step, int count) {
      const auto pack = [&](char* from, int i) {
        return i < count ? reinterpret_cast<const P*>(global(from) + at * F::bytes)[i * step] : P{};
      };
      P packs[kPacks], before[kPacks];
      DCL_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        packs[i] = pack(row, i);
        before[i] = Extrapolates ? pack(previous, i) : P{};
      }
      DCL_UNROLL
      for (int i = 0; i < kPacks; ++i) sum.add(packs[i], before[i]);
      at += count * step * P::kValues;
    };
    if (aligned) {
      constexpr int kSpan = ((kPacks - 1) * kWarp + 1) * P::kValues;
      DCL_ROLLED
      while (lanes.count() == kWarp && at + kSpan <= end) dense(kWarp, kPacks);
      if (at + P::kValues <= end) {
        const int count = (((end - at) / P::kValues - 1) >> lanes.bits) + 1;
        dense(lanes.count(), lesser(count, kPacks));
      }
    }
    const int stride = lanes.count() * P::kValues;
    DCL_ROLLED
    for (; at < end; at += 2 * stride) {
      const Place<D> near(at, F::parts, end, aligned), far(at + stride, F::parts, end, aligned);
      const P packs[] = {near.load(row), far.load(row)};
      sum.add(packs[0], Extrapolates ? near.load(previous) : P{});
      sum.add(packs[1], Extrapolates ? far.load(previous) : P{});
    }
    return {lanes.sum(sum.magnitude), Extrapolates ? lanes.sum(sum.move) : 0};
  }

  DCL_DEVICE void add_up(const Partials<Real>& partials, uint32_t segments) const {
    const Lanes lanes = Lanes::loading(segments);
    lanes.each(0, job.members, [&](uint32_t k, bool exists) {
      const uint32_t first = exists ? k * segments : 0, length = exists ? segments : 0;
      const Sizes sum{lanes.total(partials.magnitudes + first, length),
                      Extrapolates ? lanes.total(partials.moves + first, length) : 0};
      if (exists && lanes.lane() == 0) publish(k, sum);
    });
  }

  DCL_DEVICE void publish(uint32_t k, Sizes sum) const {
    weights()[k] = layer_weight(job, k, sum.magnitude);
    if constexpr (Extrapolates) moves()[k] = sum.move;
  }

  DCL_DEVICE void publish_moves() const {
    Stride<Real> mine{};
    for (int k = lane(); k < job.members; k += kWarp) mine.add(weights()[k], moves()[k]);
    const Real total = Lanes::warp().sum(mine.total), count = Lanes::warp().sum(mine.count);
    const Real largest =
        warp_reduce(mine.largest, kWarp, [](Real a, Real b) { return greater(a, b); });
    if (lane() != 0) return;
    Stride<Real>& stride = Stride<Real>::of(job, layer_);
    stride.total = total, stride.count = count, stride.largest = largest;
  }

  uint32_t layer_;
};

}  // namespace dcl::gpu
