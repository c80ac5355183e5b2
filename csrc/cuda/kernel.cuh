// One block of the fused exchange. Include the primitives first.
//
// Blocks draw tickets from a counter: one for each layer, which is taken whole unless it is split,
// and then one for each item. An item waits only for items with earlier tickets, which running
// blocks already hold, so any number of blocks makes progress and no cooperative launch is needed.
#pragma once

#include "cuda/pass.cuh"
#include "cuda/weigh.cuh"

namespace dcl::gpu {

template <Dtype D, Weighting W, bool Extrapolates>
class Block : Team<D> {
  using Real = RealOf<D>;
  using Team<D>::job, Team<D>::shared, Team<D>::lane, Team<D>::warp;

 public:
  DCL_DEVICE Block(const Job& job, const Shape& shape, Shared<D>& shared)
      : Team<D>{job, shape, shared} {}

  DCL_DEVICE void run() const {
    for (;;) {
      const uint32_t ticket = this->draw([&] { return increment_relaxed(job.counters[kTicket]); });
      if (ticket >= job.layer_count + job.item_count) break;
      const bool whole = ticket < job.layer_count;
      if (whole && job.size(ticket) > job.whole_size) continue;
      const Item item =
          whole ? Item{0, 0, ticket, 0, Kind::whole, 0} : job.items[ticket - job.layer_count];
      const uint32_t layer = item.layer;
      if (weighs() && (whole || item.kind == Kind::sum)) {
        Weigher<D, Extrapolates>(*this, layer).run(item);
      }
      if (item.kind == Kind::sum || job.action == Action::none) continue;
      // Turn 0 measures and turn 1 acts. A whole layer takes both, through one copy of the code.
      const bool measures = Extrapolates && item.kind != Kind::blend && job.writes();
      const bool acts = !Extrapolates || item.kind != Kind::measure;
      DCL_ROLLED
      for (int turn = measures ? 0 : 1; turn < (acts ? 2 : 1); ++turn) {
        const Pass<D, W, Extrapolates> pass(*this, layer, whole ? 0 : item.begin,
                                            whole ? job.size(layer) : item.end);
        if (!whole && pass.stages()) await_earlier_passes(item);
        const Real moved = pass.run(turn == 0);
        if (turn == 0) settle(item, layer, moved);
      }
    }
    // The last block out leaves the workspace ready for the next launch or graph replay.
    const uint32_t exits = this->draw([&] { return increment_acq_rel(job.counters[kExits]); }) + 1;
    if (exits < block_count()) return;
    for (uint32_t i = thread_index(); i < job.counter_count; i += kThreads) job.counters[i] = 0;
    if (thread_index() == 0 && job.advance) ++*job.round;
  }

 private:
  DCL_DEVICE bool weighs() const { return W == Weighting::layer && job.weigh; }

  // What a split layer's counter shows once its weights are known.
  DCL_DEVICE uint32_t weighed(const Split& split) const {
    return weighs() ? split.sum_items + 1 : 0;
  }

  DCL_DEVICE void await_earlier_passes(const Item& item) const {
    const bool needs_gain = Extrapolates && item.kind == Kind::blend && job.writes();
    if (!needs_gain && !weighs()) return;
    const Split& split = job.splits[item.split];
    const uint32_t goal = weighed(split) + (needs_gain ? split.measure_items + 1 : 0);
    uint32_t& done = job.counters[kFirstSplit + item.split];
    // An acquire empties the multiprocessor's L1 cache, so it is not what spins.
    while (load_acquire(done) < goal) {
      while (load_relaxed(done) < goal) back_off();
    }
  }

  // Adds up what the threads have measured. The block that completes the layer settles its gain.
  DCL_DEVICE void settle(const Item& item, uint32_t layer, Real moved) const {
    moved = Lanes::warp().sum(moved);
    if (lane() == 0) shared.moved[warp()] = moved;
    block_barrier();  // every thread has measured
    moved = warp() == 0 ? Lanes::warp().total(shared.moved, kWarps) : 0;
    if (item.kind == Kind::whole) {
      // The next pass's barriers come before anything reads it.
      if (thread_index() == 0) Stride<Real>::of(job, layer).settle(moved);
      return;
    }
    const Split& split = job.splits[item.split];
    Real* pieces = Partials<Real>::of(job, split).pieces;
    uint32_t& done = job.counters[kFirstSplit + item.split];
    if (thread_index() == 0) pieces[item.piece] = moved;
    const uint32_t finished = this->draw([&] { return increment_acq_rel(done); }) + 1;
    if (finished < weighed(split) + split.measure_items || warp() != 0) return;
    moved = Lanes::warp().total(pieces, split.measure_items);
    if (lane() != 0) return;
    Stride<Real>::of(job, layer).settle(moved);
    increment_acq_rel(done);
  }
};

}  // namespace dcl::gpu
