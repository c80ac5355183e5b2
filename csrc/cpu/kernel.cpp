// The CPU kernel. CMake compiles it once per instruction set, which DCL_ISA names.
#include "cpu/tile.h"

namespace dcl::cpu {
void yield();
}

namespace dcl::cpu::DCL_ISA {
namespace {

// Hardware prefetchers follow this many rows at once, so up to here tiles are narrow and memory is
// never idle. Beyond it they are as wide as the cache allows, and the next is prefetched by hand.
constexpr int kFollowedRows = 8;
constexpr int64_t kNarrowBytes = 1 << 10, kPageBytes = 4 << 10;
constexpr int64_t kTileCacheBytes = 256 << 10;
constexpr int64_t kAloneBytes = 8 << 20;  // of a layer that one thread may take without the others
constexpr int64_t kRunBytes = 256 << 10;  // of a row, read forward without a jump
constexpr int64_t kChainBytes = 128 * kVectorBytes;
constexpr int kSpins = 20000;  // before a waiting thread starts to yield its core

// Adds `arrived` to a counter, and returns once the thread that brings it to `goal` has run
// `finish`. That leaves the counter one past the goal.
template <class Finish>
void meet(uint32_t* counter, uint32_t arrived, uint32_t goal, Finish finish) {
  if (__atomic_add_fetch(counter, arrived, __ATOMIC_ACQ_REL) == goal) {
    finish();
    __atomic_add_fetch(counter, 1, __ATOMIC_RELEASE);
  }
  for (int spins = 0; __atomic_load_n(counter, __ATOMIC_ACQUIRE) <= goal;) {
    if (spins < kSpins) {
      ++spins;
    } else {
      yield();
    }
  }
}

template <class Real>
Real total_of(const Real* values, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += values[i];
  return Real(total);
}

template <Dtype D, Weighting W, bool Extrapolates>
class Kernel {
 public:
  static void run(const Job& job, int thread, int threads) {
    const int64_t values = job.layers[job.layer_count].begin;
    const int64_t alone =
        lesser<int64_t>(values / (8 * threads), kAloneBytes / job.members / F::bytes);
    // A thread has the same share of a large layer in every pass, so it blends what its own cache
    // holds. With more threads than segments, the turn moves on from layer to layer.
    for (uint32_t i = job.whole_count; i < job.item_count; ++i) {
      const Item& item = job.items[i];
      if (item.kind != Kind::blend || job.size(item.layer) <= alone) continue;
      const int64_t segments = job.splits[item.split].segments;
      const int64_t turn = (thread + item.split) % threads;
      take_share(job, item, segments * turn / threads, segments * (turn + 1) / threads);
    }
    // The others go to whichever thread is free, which then waits for none. The smallest go last,
    // which evens out the finish. Segments are summed alike either way.
    for (;;) {
      const uint32_t ticket = __atomic_fetch_add(job.counters + kTicket, 1, __ATOMIC_RELAXED);
      if (ticket >= job.item_count) return;
      const Item& item = job.items[job.item_count - 1 - ticket];
      if (item.kind == Kind::blend && job.size(item.layer) <= alone) {
        take_share(job, item, 0, job.splits[item.split].segments);
      }
      if (item.kind != Kind::whole) continue;
      for (auto layer = static_cast<uint32_t>(item.begin); layer < item.end; ++layer) {
        if constexpr (kByLayer) {
          if (job.weigh) weigh_whole(job, layer);
        }
        if (lacks_gain(job, layer)) {
          Stride<Real>::of(job, layer).settle(measure(job, layer, 0, job.size(layer)));
        }
        act(job, layer, 0, job.size(layer), layer + 1 < item.end);
      }
    }
  }

 private:
  using Real = RealOf<D>;
  using V = VectorOf<D>;
  using F = Format<D, V>;
  using Word = typename F::Word;
  using T = Tile<D, W>;
  static constexpr bool kByLayer = T::kByLayer;
  static constexpr int kParts = F::parts;
  static constexpr Real kUnsettled = -1;
  static constexpr Real kGainError = D == Dtype::float64 ? 0x1p-46 : 0x1p-10;  // relative, at most

  static void take_share(const Job& job, const Item& item, int64_t first, int64_t last) {
    if (first == last) return;
    const int64_t segment = job.splits[item.split].segment;
    if constexpr (kByLayer) {
      if (job.weigh) weigh_split(job, item, first, last);
    }
    if (lacks_gain(job, item.layer)) measure_split(job, item, first, last);
    act(job, item.layer, first * segment, lesser(last * segment, job.size(item.layer)), false);
  }

  // The first pass, over segments [first, last). For extrapolation they span at most kMeanRunBytes.
  static void sum_segments(const Job& job, uint32_t layer, const Split& split, int64_t first,
                           int64_t last, const Partials<Real>& sums) {
    char* const* rows = job.rows_of(layer);
    const int64_t width = split.segment * F::bytes, end = job.size(layer) * F::bytes;
    const auto vectors_before = [&](int64_t at) {
      return ceil_div<int64_t>(lesser(at, end) - first * width, kVectorBytes);
    };
    V summed[Extrapolates ? kMeanRunBytes / kVectorBytes : 1][kParts];  // the members' moves
    if (Extrapolates) memset(summed, 0, vectors_before(last * width) * sizeof summed[0]);
    const char* previous = Extrapolates ? job.previous[layer] : nullptr;
    const auto all = [](int) { return true; };
    in_groups(job.members, all, [&](const int* group, auto size) DCL_LAMBDA {
      constexpr int kRows = decltype(size)::value;
      for (int64_t segment = first; segment < last; ++segment) {
        // In two levels, because one long chain of additions loses precision.
        V totals[kRows] = {}, moves[kRows] = {};
        const int64_t stop = lesser((segment + 1) * width, end);
        for (int64_t at = segment * width; at < stop; at += kChainBytes) {
          V chains[kRows][kParts] = {}, move_chains[kRows] = {};
          const char* from[kRows];
          for (int r = 0; r < kRows; ++r) from[r] = rows[group[r]] + at;
          auto* sum = summed + (Extrapolates ? vectors_before(at) : 0);
          in_vectors(lesser(kChainBytes, stop - at),
                     [&](int64_t i, auto partial, int bytes) DCL_LAMBDA {
                       Word before{};
                       if (Extrapolates)
                         before = load<Word, partial>(previous + at + i * kVectorBytes, bytes);
                       V together[kParts];
                       DCL_UNROLL
                       for (int r = 0; r < kRows; ++r) {
                         const Word word = load<Word, partial>(from[r] + i * kVectorBytes, bytes);
                         DCL_UNROLL
                         for (int part = 0; part < kParts; ++part) {
                           const V x = F::decode(word, part);
                           chains[r][Extrapolates ? 0 : part] += Math<V>::abs(x);
                           if constexpr (Extrapolates) {
                             const V move = x - F::decode(before, part);
                             move_chains[r] = Math<V>::mul_add(move, move, move_chains[r]);
                             together[part] = (r == 0 ? sum[i][part] : together[part]) + move;
                             if (r == kRows - 1) sum[i][part] = together[part];
                           }
                         }
                       }
                     });
          DCL_UNROLL
          for (int r = 0; r < kRows; ++r) {
            for (const V& chain : chains[r]) totals[r] += chain;
            moves[r] += move_chains[r];
          }
        }
        DCL_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const int64_t unit = int64_t{group[r]} * split.segments + segment;
          sums.magnitudes[unit] = sum_of_lanes(totals[r]);
          if (Extrapolates) sums.moves[unit] = sum_of_lanes(moves[r]);
        }
      }
    });
    for (int64_t segment = first; Extrapolates && segment < last; ++segment) {
      const V* from = summed[0] + vectors_before(segment * width) * kParts;
      const V* to = summed[0] + vectors_before((segment + 1) * width) * kParts;
      V squares[4] = {};
      for (; from + 4 <= to; from += 4) {
        DCL_UNROLL
        for (int i = 0; i < 4; ++i) squares[i] = Math<V>::mul_add(from[i], from[i], squares[i]);
      }
      for (; from < to; ++from) squares[0] = Math<V>::mul_add(*from, *from, squares[0]);
      sums.pieces[segment] = sum_of_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])) /
                             job.members / job.members;
    }
  }

  // Turns a layer's magnitudes, which are in its row of weights, into weights and alpha.
  // `mean_move` is the squared move of the members' plain mean.
  static void publish(const Job& job, uint32_t layer, Real mean_move) {
    Real* weights = job.row_of<Real>(job.weights, layer);
    Real* alpha = job.row_of<Real>(job.alpha, layer);
    double total = 0;
    for (int k = 0; k < job.members; ++k) total += weights[k] = layer_weight(job, k, weights[k]);
    for (int k = 0; k < job.members; ++k) alpha[k] = alpha_of(weights[k], Real(total));
    if constexpr (Extrapolates) {
      const Real* moves = job.row_of<Real>(job.moves, layer);
      Stride<Real> stride{0, 0, 0, Stride<Real>::of(job, layer).usual, kUnsettled};
      Real uneven = 0;
      for (int k = 0; k < job.members; ++k) {
        stride.add(weights[k], moves[k]);
        uneven += (alpha[k] - Real(1) / job.members) * (alpha[k] - Real(1) / job.members);
      }
      // The gain needs the consensus's move, which takes a pass of its own. But in a large layer,
      // members that are a few steps apart have nearly even shares, and then their plain mean's
      // move serves: the two lengths differ by at most the root of uneven * total.
      const bool serves = stride.count == job.members &&
                          uneven * stride.total <= kGainError * kGainError * mean_move;
      if (job.writes() && (serves || !stride.stepped())) stride.settle(mean_move);
      Stride<Real>::of(job, layer) = stride;
    }
  }

  static void weigh_whole(const Job& job, uint32_t layer) {
    Real mean_move = 0;
    sum_segments(job, layer, Split{0, job.size(layer), 1, 1, 0}, 0, 1,
                 {job.row_of<Real>(job.weights, layer),
                  Extrapolates ? job.row_of<Real>(job.moves, layer) : nullptr, &mean_move});
    publish(job, layer, mean_move);
  }

  // Returns once the layer's weights are published, by the thread that sums its last segment.
  static void weigh_split(const Job& job, const Item& item, int64_t first, int64_t last) {
    const Split& split = job.splits[item.split];
    const auto partials = Partials<Real>::of(job, split);
    const int64_t step = greater<int64_t>(
        1, (Extrapolates ? kMeanRunBytes : kRunBytes) / (split.segment * F::bytes));
    for (int64_t at = first; at < last; at += step) {
      sum_segments(job, item.layer, split, at, lesser(at + step, last), partials);
    }
    const int64_t segments = split.segments;
    meet(job.counters + kFirstSplit + item.split, last - first, segments, [&] {
      const auto add_up = [&](const Real* parts, void* table) {
        Real* row = job.row_of<Real>(table, item.layer);
        for (int k = 0; k < job.members; ++k) row[k] = total_of(parts + k * segments, segments);
      };
      add_up(partials.magnitudes, job.weights);
      if (Extrapolates) add_up(partials.moves, job.moves);
      publish(job, item.layer, Extrapolates ? total_of(partials.pieces, segments) : 0);
    });
  }

  static bool lacks_gain(const Job& job, uint32_t layer) {
    return Extrapolates && job.writes() &&
           (!job.weigh || Stride<Real>::of(job, layer).stretch == kUnsettled);
  }

  // Returns once the layer's gain is settled, by the thread that measures its last segment.
  static void measure_split(const Job& job, const Item& item, int64_t first, int64_t last) {
    const Split& split = job.splits[item.split];
    Real* pieces = Partials<Real>::of(job, split).pieces;
    for (int64_t segment = first; segment < last; ++segment) {
      const int64_t begin = segment * split.segment;
      pieces[segment] =
          measure(job, item.layer, begin, lesser(begin + split.segment, job.size(item.layer)));
    }
    const uint32_t goal = (job.weigh ? split.segments + 1 : 0) + split.segments;
    meet(job.counters + kFirstSplit + item.split, last - first, goal,
         [&] { Stride<Real>::of(job, item.layer).settle(total_of(pieces, split.segments)); });
  }

  // The squared move of the consensus, over values [begin, end) of a layer.
  static Real measure(const Job& job, uint32_t layer, int64_t begin, int64_t end) {
    Real moved = 0;
    in_tiles(job, layer, begin, end, false, [&](T& tile, Lookahead&) DCL_LAMBDA {
      if (tile.alive || job.action == Action::adopt) moved += tile.measure(job.previous[layer]);
    });
    return moved;
  }

  // Carries out the job's action on values [begin, end) of a layer.
  static void act(const Job& job, uint32_t layer, int64_t begin, int64_t end, bool goes_on) {
    if (job.action == Action::none) return;
    if (Extrapolates && job.writes() && Stride<Real>::of(job, layer).count == 0) return;
    const uint32_t key = kParts == 2 ? rounding_key(job, layer) : 0;
    in_tiles(job, layer, begin, end, goes_on, [&](T& tile, Lookahead& ahead) DCL_LAMBDA {
      const int64_t first = tile.at / F::bytes, count = tile.bytes / F::bytes;
      if (job.writes() && Extrapolates) {
        tile.extrapolate(job.previous[layer], Stride<Real>::of(job, layer).stretch, key, ahead);
      } else if (job.writes()) {
        tile.blend(key, ahead);
      } else {
        const Sums<W, Real> sums(job, layer);
        for (int64_t i = 0; i < count && !tile.alive; ++i) {
          T::value(tile.half, i) = T::value(tile.weight, i) = 0;
        }
        if (first == 0) sums.put_total(T::value(tile.weight, 0));
        for (int64_t i = 0; i < count; ++i) {
          sums.put(first + i, {T::value(tile.half, i), T::value(tile.weight, i)});
        }
      }
    });
  }

  // Calls use(tile, lookahead) on tiles of values [begin, end), each with its consensus. `goes_on`
  // says that this thread takes the next layer too.
  template <class Use>
  static DCL_INLINE void in_tiles(const Job& job, uint32_t layer, int64_t begin, int64_t end,
                                  bool goes_on, Use use) {
    T tile(job, layer);
    const bool followed = job.members <= kFollowedRows;
    const int64_t pages = greater<int64_t>(1, kTileCacheBytes / job.members / kPageBytes);
    const int64_t row_bytes = followed ? kNarrowBytes : lesser(pages * kPageBytes, T::kBytes);
    const int64_t width = row_bytes / F::bytes, tiles = ceil_div(end - begin, width);
    // Last summed, first blended: that end of a large layer is the one still in cache.
    const int64_t run = job.weigh ? kRunBytes / row_bytes : tiles;
    const auto start_of = [&](int64_t t) DCL_LAMBDA {
      return begin + (greater<int64_t>(0, tiles - (t / run + 1) * run) + t % run) * width;
    };
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t first = start_of(t), count = lesser(width, end - first);
      tile.at = first * F::bytes;
      tile.bytes = count * F::bytes;
      Lookahead ahead;
      if (!followed && t + 1 < tiles) {
        const int64_t next = start_of(t + 1);
        ahead = Lookahead(tile.rows, job.members, next * F::bytes,
                          lesser(width, end - next) * F::bytes);
      } else if (!followed && goes_on) {
        ahead = Lookahead(job.rows_of(layer + 1), job.members, 0,
                          lesser(width, job.size(layer + 1)) * F::bytes);
      }
      if (job.action == Action::adopt) {
        const Sums<W, Real> sums(job, layer);
        for (V& part : tile.half[(tile.bytes - 1) / kVectorBytes]) part = V{};
        for (int64_t i = 0; i < count; ++i) T::value(tile.half, i) = sums.half(first + i);
      } else {
        tile.gather(Real(job.uniform_weight), ahead);
      }
      use(tile, ahead);
    }
  }
};

}  // namespace

void work(const Job& job, int thread, int threads) { dispatch<Kernel>(job, thread, threads); }

}  // namespace dcl::cpu::DCL_ISA
