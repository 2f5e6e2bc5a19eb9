// The attention forward for Hopper on a paged cache. A tile packs heads as in decode.cuh, and may
// be of a prefill, of speculative tokens or of one token.
#pragma once

#include "attention/flash/forward_mainloop.cuh"
#include "attention/paged/work_list.cuh"

template <class Config>
struct Paged {
  static constexpr bool kHasParts = true, kReadsKeysOnce = Config::reads_keys_once;
  static_assert(Config::packs_heads && Config::slices == 1);

  WorkList<typename Config::Element> list;

  DEVICE int queries_per_tile() const { return list.tile_queries; }

  // A part is the item's number, and in its lowest bit whether an earlier split has the same rows.
  static DEVICE int part_of(int number, const Item& item) {
    return 2 * number + (item.split.index > 0);
  }
  static DEVICE bool counts_sinks(int part) { return part % 2 == 0; }

  template <class Staging>
  DEVICE void store(const Fragment<Config::value_size>& values, const LogSumExp (&log_sum_exp)[2],
                    const Patch<Config>& patch, int part, Staging&, const LogSumExps&) const {
    const Item item = list.items.load(part / 2);
    UNROLL for (int half = 0; half < 2; ++half) {
      list.store_row(values, half, log_sum_exp[half], patch, item, 0);
    }
  }
};

template <class Config>
using FlashPaged = ForwardMainloop<Config, Paged<Config>>;
