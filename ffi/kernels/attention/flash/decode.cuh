// The attention forward for Hopper when queries are few, as in decoding.
#pragma once

#include "attention/flash/forward_mainloop.cuh"

// A tile's rows are several heads of a few queries, which share their keys (PackGQA). With 4 heads:
//
//   row     0   1   2   3   4   5   6   7  ...
//   query   0   0   0   0   1   1   1   1
//   head    0   1   2   3   0   1   2   3
//
// To fill the GPU, the keys of a tile may be split over several blocks.
template <class Config>
struct Decode {
  static constexpr bool kHasParts = true, kReadsKeysOnce = true;
  static_assert(Config::packs_heads && Config::slices == 1);

  SplitOutput<typename Config::Element> split;
  int tile_queries;

  DEVICE int queries_per_tile() const { return tile_queries; }
  DEVICE int splits() const { return split.splits.value; }
  static DEVICE bool counts_sinks(int split_index) { return split_index == 0; }

  // The splits of a tile have neighbouring ranks. This leaves the rank of the tile itself.
  DEVICE Split take_split(int& rank) const {
    return {split.splits.divmod(rank), split.splits.value};
  }

  // The rows are few and not neighbours in memory, so they leave from registers.
  template <class Staging>
  DEVICE void store(const Fragment<Config::value_size>& values, const LogSumExp (&log_sum_exp)[2],
                    const Patch<Config>& patch, int split_index, Staging&,
                    const LogSumExps& log_sum_exps) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int end = imin(patch.tile_row + tile_queries, patch.problem.queries);
      split.store_row(values, half, log_sum_exp[half], patch, patch.own_row(half).position < end,
                      split_index, 0, log_sum_exps);
    }
  }
};

template <class Config>
using FlashDecode = ForwardMainloop<Config, Decode<Config>>;
