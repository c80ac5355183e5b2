// Cuts layers into work items and orders them, on the host, for either device.
#pragma once

#include <cstddef>
#include <vector>

#include "job.h"

namespace dcl {

// A layer, or a piece of one: `size` values from `start` in each member's tensor number `source`.
struct Span {
  int64_t source, start, size, id;
};

// How a device wants its work cut. Sizes are in bytes; a row is one member's part.
struct Grain {
  int64_t whole;        // a layer up to this size over all members goes to one worker
  bool packs;           // such layers are packed into items; otherwise they get none
  int64_t layer_cost;   // what a layer counts for at least, when they are packed
  int64_t segment_row;  // least size of a unit
  int64_t max_units;    // segments grow to keep a layer at about this many units
  int64_t sum_item;     // about what a sum item reads
  int64_t blend_row;    // width of a blend or measure item
  int64_t lag;          // other work placed between a layer's passes, to hide the wait
  int64_t cached;  // a larger layer gains little from the cache, so its items are twice as large
};

class Plan {
 public:
  // `bases` holds the tensors' addresses, [source][member]. To extrapolate, `previous` holds an
  // address for each span, which is then a whole layer. The caller vouches for the memory.
  Plan(Dtype dtype, Weighting weighting, bool weigh, int members,
       const std::vector<uintptr_t>& bases, const std::vector<uintptr_t>& previous,
       const std::vector<Span>& spans, const Grain& grain);

  // A workspace holds the tables and zeroed counters, then the partial sums.
  size_t table_bytes() const { return partials_at_; }
  size_t workspace_bytes() const { return workspace_bytes_; }
  int64_t bytes() const { return layers_.back().begin * value_bytes(job_.dtype) * job_.members; }
  void write_tables(char* host) const;

  // The job for a workspace that starts with those tables; the run's arguments are left zero.
  Job job(char* workspace) const;

 private:
  void cut(const Grain& grain);

  Job job_{};
  std::vector<Layer> layers_;
  std::vector<Split> splits_;
  std::vector<Item> items_;
  std::vector<uintptr_t> rows_;  // the members', then the previous values'
  int64_t partial_count_ = 0;
  size_t splits_at_, items_at_, rows_at_, counters_at_, partials_at_, workspace_bytes_;
};

}  // namespace dcl
