// The filter gradient of a depthwise convolution, in float32 arithmetic.
//
// A thread keeps one slab of taps for a few channels, and loops over many tiles. The block's
// workers then add up their sums, which gives one of the splits that SumPartials adds.
#pragma once

#include "conv/depthwise/thread_tile.cuh"

template <class Config>
struct DepthwiseFilterGradient {
  using Element = typename Config::Element;
  using Geometry = ThreadTile<Config>;
  using Values = typename Geometry::Values;
  static constexpr int kThreads = 128, kResidentBlocks = Config::resident_blocks;
  static constexpr int kChannels = Config::channels;
  static constexpr int kTapsX = Config::taps_x, kTapsY = Config::taps_y;

  struct Arguments {
    Global<Element> input, output_gradient;
    Global<float> partials;  // (split, tap, channel)
    i64 split_stride;
    Geometry geometry;
    FastDivmod slabs_x, slabs_y, slabs_z, channel_blocks;
    FastDivmod block_vectors;  // Of channels. Each vector has `workers` threads.
    FastDivmod copies;         // The channel multiplier.
    int workers, splits, tiles;
  };

  struct Storage {
    Shared<float> sums[kTapsX * kChannels][kThreads];
  };

  using Sums = float[kTapsY][kTapsX][kChannels];

  static DEVICE void add_tile(const Arguments& arguments, const typename Geometry::Tile& tile,
                              const typename Geometry::Slab& slab, int channel, Sums& sums) {
    Values gradients[Config::height][Config::width];
    auto load = [&](int row, int column, Cursor<Element> place, bool exists) {
      gradients[row][column] = Values::load(place, 0, exists);
    };
    auto add = [&](int row, int column, int j, int i, const Values& values) {
      UNROLL for (int c = 0; c < kChannels; ++c) {
        sums[j][i][c] = multiply_add(values[c], gradients[row][column][c], sums[j][i][c]);
      }
    };
    const int source = arguments.copies.quotient(channel);
    arguments.geometry.for_results(arguments.output_gradient, tile, channel, load);
    arguments.geometry.for_windows(arguments.input, tile, slab, source, add);
  }

  // What one thread does.
  struct Work {
    typename Geometry::Slab slab;
    int split, worker, vector, channel;
    bool exists;
  };

  static DEVICE Work find_work(const Arguments& arguments) {
    int split = block_index(), worker = thread_index();
    const typename Geometry::Slab slab = {arguments.slabs_x.divmod(split) * kTapsX,
                                          arguments.slabs_y.divmod(split) * kTapsY,
                                          arguments.slabs_z.divmod(split)};
    const int vectors = arguments.block_vectors.value,
              vector = arguments.block_vectors.divmod(worker);
    const int channel = (arguments.channel_blocks.divmod(split) * vectors + vector) * kChannels;
    const bool exists = worker < arguments.workers && channel < arguments.geometry.result_channels;
    return {slab, split, worker, vector, channel, exists};
  }

  template <class Visit>
  static DEVICE void for_tiles(const Arguments& arguments, const Work& work, Visit visit) {
    NO_UNROLL for (u32 number = work.split * arguments.workers + work.worker;
                   work.exists && number < arguments.tiles;
                   number += arguments.splits * arguments.workers) {
      visit(arguments.geometry.tile(number));
    }
  }

  // The workers share out a row of taps to add up. Only the first `taps` of them exist.
  template <int TAPS>
  static DEVICE void add_up_row(const Arguments& arguments, const Work& work,
                                const float (&sums)[TAPS][kChannels], i64 first_tap, int taps) {
    Storage& shared = shared_storage<Storage>();
    UNROLL for (int i = 0; i < TAPS * kChannels; ++i) {
      shared.sums[i][thread_index()].store(sums[i / kChannels][i % kChannels]);
    }
    sync_block();  // Every worker's sums are there.
    const int count = work.exists ? imin(taps, TAPS) * kChannels : 0;
    NO_UNROLL for (int i = work.worker; i < count; i += arguments.workers) {
      float total = 0;
      NO_UNROLL for (int other = 0; other < arguments.workers; ++other) {
        total += shared.sums[i][other * arguments.block_vectors.value + work.vector].load();
      }
      const i64 row = (first_tap + i / kChannels) * arguments.geometry.result_channels;
      const i64 value = row + work.channel + i % kChannels;
      arguments.partials.store(work.split * arguments.split_stride + value, total);
    }
  }

  static DEVICE void add_up(const Arguments& arguments, const Work& work, const Sums& sums) {
    const auto &x = arguments.geometry.x, &y = arguments.geometry.y;
    UNROLL for (int j = 0; j < kTapsY; ++j) {
      if (j > 0) sync_block();  // The previous row has been added up.
      const int row = work.slab.y + j;
      const i64 first_tap = (work.slab.z * y.filter_taps + row) * x.filter_taps + work.slab.x;
      add_up_row(arguments, work, sums[j], first_tap,
                 row < y.filter_taps ? x.filter_taps - work.slab.x : 0);
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    const Work work = find_work(arguments);
    // dw += x dy, over this worker's tiles.
    Sums sums = {};
    for_tiles(arguments, work,
              [&](const auto& tile) { add_tile(arguments, tile, work.slab, work.channel, sums); });
    add_up(arguments, work, sums);
  }
};
