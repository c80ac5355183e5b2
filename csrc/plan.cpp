#include "plan.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

namespace dcl {
namespace {

// A row this short is never split, which keeps the partial sums under 1% of the parameters.
constexpr int64_t kShortRow = 1024;

template <class T>
size_t byte_size(const std::vector<T>& table) {
  return table.size() * sizeof(T);
}

template <class T>
void put(const std::vector<T>& table, char* to) {
  if (!table.empty()) std::memcpy(to, table.data(), byte_size(table));
}

}  // namespace

Plan::Plan(Dtype dtype, Weighting weighting, bool weigh, int members,
           const std::vector<uintptr_t>& bases, const std::vector<uintptr_t>& previous,
           const std::vector<Span>& spans, const Grain& grain) {
  if (members < 1) throw std::invalid_argument("a plan needs a member");
  job_.dtype = dtype;
  job_.weighting = weighting;
  job_.extrapolate = !previous.empty();
  job_.weigh = weigh && (weighting == Weighting::layer || job_.extrapolate);
  if (job_.extrapolate && (previous.size() != spans.size() || weighting == Weighting::element)) {
    throw std::invalid_argument("extrapolation needs weights and previous values for each layer");
  }
  job_.members = members;

  const int64_t sources = static_cast<int64_t>(bases.size()) / members;
  int64_t begin = 0;
  layers_.reserve(spans.size() + 1);
  rows_.reserve(spans.size() * members);
  for (const Span& span : spans) {
    if (span.source < 0 || span.source >= sources || span.start < 0 || span.size < 0) {
      throw std::invalid_argument("a span lies outside its tensors");
    }
    uintptr_t low_bits = job_.extrapolate ? previous[layers_.size()] % kPackBytes : 0;
    for (int member = 0; member < members; ++member) {
      rows_.push_back(bases[span.source * members + member] + span.start * value_bytes(dtype));
      low_bits |= rows_.back() % kPackBytes;
    }
    layers_.push_back({begin, static_cast<uint32_t>(span.id), low_bits == 0});
    begin += span.size;
  }
  layers_.push_back({begin, 0, 0});
  rows_.insert(rows_.end(), previous.begin(), previous.end());
  job_.layer_count = static_cast<uint32_t>(spans.size());

  cut(grain);
  job_.item_count = static_cast<uint32_t>(items_.size());
  job_.counter_count = kFirstSplit + static_cast<uint32_t>(splits_.size());

  splits_at_ = byte_size(layers_);
  items_at_ = splits_at_ + byte_size(splits_);
  rows_at_ = items_at_ + byte_size(items_);
  counters_at_ = rows_at_ + byte_size(rows_);
  partials_at_ = counters_at_ + ceil_div<size_t>(job_.counter_count, 2) * 8;
  workspace_bytes_ = partials_at_ + partial_count_ * std::max(4, value_bytes(dtype));
}

void Plan::cut(const Grain& grain) {
  const int64_t members = job_.members, bytes = value_bytes(job_.dtype);
  std::vector<uint32_t> large;
  int64_t pack_cost = 0;
  job_.whole_size = std::max(grain.whole / members, kShortRow) / bytes;
  for (uint32_t layer = 0; layer < job_.layer_count; ++layer) {
    const int64_t size = layers_[layer + 1].begin - layers_[layer].begin;
    if (size > job_.whole_size) large.push_back(layer);
    if (size > job_.whole_size || !grain.packs) continue;
    const int64_t cost = std::max(size * members * bytes, grain.layer_cost);
    if (items_.empty() || items_.back().end != layer || pack_cost + cost > grain.whole) {
      items_.push_back({layer, layer, 0, 0, Kind::whole, 0});
      pack_cost = 0;
    }
    ++items_.back().end;
    pack_cost += cost;
  }
  job_.whole_count = static_cast<uint32_t>(items_.size());

  // The clock counts the bytes that the items so far read.
  std::multimap<int64_t, Item> held;  // items that wait for earlier passes, by when they are due
  int64_t clock = 0;
  const auto release = [&](bool all) {
    for (; !held.empty() && (all || held.begin()->first <= clock); held.erase(held.begin())) {
      const Item& item = items_.emplace_back(held.begin()->second);
      clock += (item.end - item.begin) * members * bytes;
    }
  };
  for (const uint32_t layer : large) {
    const int64_t size = layers_[layer + 1].begin - layers_[layer].begin;
    const int64_t scale = size * members * bytes > grain.cached ? 2 : 1;
    const int64_t least = scale * grain.segment_row / bytes;
    const int64_t segment = least * ceil_div(ceil_div(size, least) * members, grain.max_units);
    const int64_t segments = ceil_div(size, segment), units = job_.weigh ? segments * members : 0;
    const int64_t step = std::max<int64_t>(1, grain.sum_item / grain.segment_row);
    const int64_t width = scale * grain.blend_row / bytes, pieces = ceil_div(size, width);
    const auto split = static_cast<uint32_t>(splits_.size());
    splits_.push_back({partial_count_, segment, static_cast<uint32_t>(segments),
                       static_cast<uint32_t>(ceil_div(units, step)),
                       static_cast<uint32_t>(job_.extrapolate ? pieces : 0)});
    partial_count_ += job_.extrapolate ? 2 * units + std::max(segments, pieces) : units;
    for (int64_t unit = 0; unit < units; unit += step) {
      items_.push_back({unit, std::min(units, unit + step), layer, split, Kind::sum, 0});
      clock += (items_.back().end - unit) * std::min(segment, size) * bytes;
      release(false);
    }
    // Each pass starts where the last one ended: that end of a large layer is still in cache.
    bool backward = job_.weigh;
    int64_t due = clock;
    for (const Kind kind : {Kind::measure, Kind::blend}) {
      if (kind == Kind::measure && !job_.extrapolate) continue;
      due += scale * grain.lag;
      for (int64_t i = 0; i < pieces; ++i) {
        const auto piece = static_cast<uint32_t>(backward ? pieces - 1 - i : i);
        const int64_t at = piece * width;
        held.emplace(due, Item{at, std::min(size, at + width), layer, split, kind, piece});
      }
      backward = !backward;
      due += size * members * bytes;
    }
    release(false);
  }
  release(true);
}

void Plan::write_tables(char* host) const {
  put(layers_, host);
  put(splits_, host + splits_at_);
  put(items_, host + items_at_);
  put(rows_, host + rows_at_);
  std::memset(host + counters_at_, 0, partials_at_ - counters_at_);
}

Job Plan::job(char* workspace) const {
  Job job = job_;
  job.layers = reinterpret_cast<const Layer*>(workspace);
  job.splits = reinterpret_cast<const Split*>(workspace + splits_at_);
  job.items = reinterpret_cast<const Item*>(workspace + items_at_);
  job.rows = reinterpret_cast<char* const*>(workspace + rows_at_);
  job.previous = job.rows_of(job.layer_count);
  job.counters = reinterpret_cast<uint32_t*>(workspace + counters_at_);
  job.partials = workspace + partials_at_;
  return job;
}

}  // namespace dcl
