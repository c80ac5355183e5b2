// A pass over some values of all members: it gathers their consensus, and carries out the job's
// action. Include the primitives first.
#pragma once

#include "cuda/team.cuh"

namespace dcl::gpu {

// A tile goes from memory to the stash, and from there a strip at a time to registers. The next
// tile's strip is then on its way to the same slots while this one is blended.
//
// A thread's row j is the member group() + j * shape.groups. Its first kSlots rows are near: their
// values pass through the stash, and their addresses and weights are on chip.
template <Dtype D, Weighting W, bool Extrapolates>
class Pass : Team<D> {
  using Real = RealOf<D>;
  using P = Pack<D>;
  using F = typename P::F;
  using Team<D>::job, Team<D>::shape, Team<D>::shared;
  static constexpr bool kByLayer = W == Weighting::layer;

 public:
  // Starts to load values [begin, end) of a layer. Nothing writes those before this pass does.
  DCL_DEVICE Pass(const Team<D>& team, uint32_t layer, int64_t begin, int64_t end)
      : Team<D>(team),
        layer_(layer),
        aligned_(job.layers[layer].aligned),
        length_(static_cast<int>(end - begin)),
        begin_(begin) {
    if (stages()) shared.members[thread_index()].address = address(staged_group(), staged_row());
    block_barrier();  // the addresses are staged
    DCL_ROLLED
    for (int at = 0, slot = 0; at < tile_width(); at += width(), slot += shape.rows)
      fetch(at, slot);
  }

  // Whether this thread brings weights on chip, and so must wait until they are known.
  DCL_DEVICE bool stages() const { return this->warp() * kWarp < shape.groups * kSlots; }

  // If it `measures`, it writes nothing, and returns its part of the consensus's squared move.
  DCL_DEVICE Real run(bool measures) const {
    if (stages()) stage_weights();
    block_barrier();  // the weights are staged
    const bool idle =
        Extrapolates && !measures && job.writes() && Stride<Real>::of(job, layer_).count == 0;
    const Group<Real> mine = shared.groups[group()];
    const uint32_t key = F::parts == 2 ? rounding_key(job, layer_) : 0;
    Real moved = 0;
    DCL_ROLLED
    for (int tile = 0; tile < length_ && !idle; tile += tile_width()) {
      await_copies();
      const int end = lesser(length_, tile + tile_width());
      DCL_ROLLED
      for (int at = tile, slot = 0; at < end; at += width(), slot += shape.rows) {
        moved += strip(at, slot, mine, key, measures);
      }
    }
    await_copies();
    return group() == 0 ? moved : 0;
  }

 private:
  DCL_DEVICE int group() const { return thread_index() >> shape.column_bits; }
  DCL_DEVICE int column() const { return thread_index() & (shape.columns - 1); }
  DCL_DEVICE int width() const { return shape.columns * P::kValues; }
  DCL_DEVICE int tile_width() const { return shape.strips * width(); }
  DCL_DEVICE int staged_group() const { return thread_index() / kSlots & (shape.groups - 1); }
  static DCL_DEVICE int staged_row() { return thread_index() % kSlots; }
  DCL_DEVICE const Member<Real>& near(int j) const { return shared.members[group() * kSlots + j]; }
  DCL_DEVICE P& stash(int slot) const { return shared.stash[slot][thread_index()]; }

  // A row past the last member has no weight, and reads its group's first.
  DCL_DEVICE char* address(int group, int j) const {
    const int k = group + j * shape.groups;
    return job.rows_of(layer_)[k < job.members ? k : group] + begin_ * F::bytes;
  }

  DCL_DEVICE Member<Real> member(int group, int j) const {
    const int k = group + j * shape.groups;
    if (k >= job.members || (!kByLayer && job.is_excluded(k))) return {address(group, j), 0, 0};
    const Real weight =
        kByLayer ? job.template row_of<Real>(job.weights, layer_)[k] : Real(job.uniform_weight);
    const Real beta = Extrapolates ? 1 : job.template beta_of<Real>(k);
    return {address(group, j), weight, weight == 0 ? 0 : beta};
  }

  // A run of kSlots lanes serves a group.
  DCL_DEVICE void stage_weights() const {
    Real total = 0, most = 0;
    int heaviest = 0;
    bool lacks = false;
    DCL_ROLLED
    for (int j = staged_row(); j < shape.rows; j += kSlots) {
      const Member<Real> row = member(staged_group(), j);
      if (j < kSlots) {
        Member<Real>& staged = shared.members[thread_index()];
        staged.weight = row.weight, staged.beta = row.beta, lacks = row.weight == 0;
      }
      if (row.weight > most) most = row.weight, heaviest = j;
      total += row.weight;
    }
    const auto largest = [](auto own) {
      return warp_reduce(own, kSlots, [](auto a, auto b) { return greater(a, b); });
    };
    const Group<Real> found{Lanes{kSlotBits}.sum(total),
                            largest(most == largest(most) ? heaviest : 0), largest(int{lacks})};
    const bool spare = thread_index() >= shape.groups * kSlots;
    if (staged_row() == 0 && !spare) shared.groups[staged_group()] = found;
  }

  template <class Near, class Far>
  DCL_DEVICE void each_row(Near visit_near, Far visit_far) const {
    DCL_UNROLL
    for (int j = 0; j < kSlots; ++j) {
      if (j && j >= shape.rows) return;
      visit_near(j);
    }
    DCL_ROLLED
    for (int j = kSlots; j < shape.rows; ++j) {
      if (const Member<Real> row = member(group(), j); row.weight != 0) visit_far(row);
    }
  }

  // In an unaligned layer, neighbouring threads take neighbouring words, so that the narrow
  // accesses still coalesce.
  DCL_DEVICE Place<D> place(int strip) const {
    return {strip + column() * (aligned_ ? P::kValues : F::parts),
            (aligned_ ? 1 : shape.columns) * F::parts, length_, aligned_};
  }

  DCL_DEVICE void fetch(int strip, int slot) const {
    if (strip >= length_) return;
    const Place<D> where = place(strip);
    if (!where.dense) {
      DCL_ROLLED
      for (int j = 0; j < lesser(shape.rows, kSlots); ++j) {
        where.fetch(stash(slot + j), near(j).address);
      }
      return;
    }
    char* rows[kSlots];  // all first, as a copy that follows a read of shared memory must wait
    DCL_UNROLL
    for (int j = 0; j < kSlots; ++j) rows[j] = near(j).address;
    DCL_UNROLL
    for (int j = 0; j < kSlots; ++j) {
      if (j < shape.rows) where.fetch(stash(slot + j), rows[j]);
    }
  }

  // Gives rows with no weight values that add nothing, so that gathering need not test for them:
  // zeros, or NaN where weights go by value.
  DCL_DEVICE void blank(int slot) const {
    P nothing;
    memset(&nothing, kByLayer ? 0 : 0xff, sizeof nothing);
    DCL_ROLLED
    for (int j = 0; j < lesser(shape.rows, kSlots); ++j) {
      if (near(j).weight == 0) stash(slot + j) = nothing;
    }
  }

  // One pack of every member.
  DCL_DEVICE Real strip(int at, int slot, const Group<Real>& mine, uint32_t key,
                        bool measures) const {
    const Place<D> where = place(at);
    char* previous = Extrapolates ? job.previous[layer_] + begin_ * F::bytes : nullptr;
    P common = Extrapolates ? where.load(previous) : P{}, anchor{}, packs[kSlots];
    if (mine.lacks_rows) blank(slot);
    if constexpr (kByLayer) {
      anchor = mine.heaviest < kSlots ? stash(slot + mine.heaviest)
                                      : where.load(address(group(), mine.heaviest));
    }
    Real half[P::kWords][F::parts];
    // 16-bit words are gathered one part at a time, which halves the registers for running sums.
    DCL_UNROLL
    for (int part = 0; part < F::parts; ++part) {
      Gather<W, Real> running[P::kWords];
      const auto add = [&](const P& pack, Real weight) {
        DCL_UNROLL
        for (int w = 0; w < P::kWords; ++w) running[w].add(F::decode(pack.words[w], part), weight);
      };
      DCL_UNROLL
      for (int w = 0; w < P::kWords; ++w) {
        if constexpr (kByLayer) running[w].start(F::decode(anchor.words[w], part));
      }
      each_row(
          [&](int j) {
            if (part == 0) packs[j] = stash(slot + j);
            add(packs[j], near(j).weight);
          },
          [&](const Member<Real>& row) { add(where.load(row.address), row.weight); });
      if (part == 0) fetch(at + tile_width(), slot);
      Mean<Real> means[P::kWords];
      DCL_UNROLL
      for (int w = 0; w < P::kWords; ++w) {
        if constexpr (kByLayer) {  // with no weight, all rows are blank
          means[w] = {running[w].half(mine.weight > 0 ? mine.weight : 1), mine.weight};
        } else {
          means[w] = running[w].mean();
        }
      }
      if (shape.groups > 1) merge_groups(means);
      if (job.action != Action::blend) pass_sums(where, part, means);
      DCL_UNROLL
      for (int w = 0; w < P::kWords; ++w) half[w][part] = means[w].half;
    }
    if (!job.writes()) return 0;
    if (measures) {
      Real moved = 0;
      DCL_UNROLL
      for (int w = 0; w < P::kWords; ++w) moved += F::squared_move(common.words[w], half[w]);
      return moved;
    }

    uint32_t noise[P::kWords];
    DCL_UNROLL
    for (int w = 0; w < P::kWords; ++w) {
      noise[w] = mix32(key + static_cast<uint32_t>((begin_ + where.index(w)) >> 1));
    }
    if constexpr (Extrapolates) {
      const Real stretch = Stride<Real>::of(job, layer_).stretch;
      DCL_UNROLL
      for (int w = 0; w < P::kWords; ++w) {
        common.words[w] = F::extrapolated(common.words[w], half[w], stretch, noise[w]);
      }
      // Every group read the previous values before the merge's barriers.
      if (group() == 0) where.store(previous, common);
    }
    const auto write_all = [&] {
      const auto write = [&](const Member<Real> row, P pack) {
        DCL_UNROLL
        for (int w = 0; w < P::kWords && !Extrapolates; ++w) {
          pack.words[w] =
              F::template blended<!kByLayer>(pack.words[w], half[w], row.beta, noise[w]);
        }
        where.store(row.address, Extrapolates ? common : pack, row.beta != 0);
      };
      each_row([&](int j) { write(near(j), packs[j]); },
               [&](const Member<Real>& row) { write(row, where.load(row.address)); });
    };
    where.dense ? write_all() : write_all();  // compiled twice, so that no row tests it again
    return 0;
  }

  // The means go to the job's sums, or to adopt those, give way to them.
  DCL_DEVICE void pass_sums(const Place<D>& where, int part, Mean<Real> (&means)[P::kWords]) const {
    const Sums<W, Real> sums(job, layer_);
    const bool adopts = job.action == Action::adopt;
    if (!adopts && group() != 0) return;
    if (!adopts && begin_ + where.index(0, part) == 0) sums.put_total(means[0].weight);
    DCL_UNROLL
    for (int w = 0; w < P::kWords; ++w) {
      const int64_t i = begin_ + where.index(w, part);
      if (adopts) means[w].half = where.has(w, part) ? sums.half(i) : 0;
      if (!adopts && where.has(w, part)) sums.put(i, means[w]);
    }
  }

  // Replaces each group's means by those over all groups, merged in a fixed order.
  DCL_DEVICE void merge_groups(Mean<Real> (&means)[P::kWords]) const {
    DCL_UNROLL
    for (int w = 0; w < P::kWords; ++w) shared.means[w][thread_index()] = means[w];
    block_barrier();  // every group has written
    DCL_ROLLED
    for (int w = group(); w < P::kWords; w += shape.groups) {
      Mean<Real>* all = shared.means[w] + column();
      Mean<Real> mean = all[0];
      for (int at = shape.columns; at < kThreads; at += shape.columns) mean = merge(mean, all[at]);
      all[0] = mean;
    }
    block_barrier();  // the merged means are in the first group's places
    DCL_UNROLL
    for (int w = 0; w < P::kWords; ++w) means[w] = shared.means[w][column()];
    block_barrier();  // they are read, so the next strip may overwrite them
  }

  uint32_t layer_;
  bool aligned_;
  int length_;
  int64_t begin_;  // places and the members' addresses count from here
};

}  // namespace dcl::gpu
