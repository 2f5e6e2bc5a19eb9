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

  static DEVICE void run(const Arguments& arguments) {
    const Geometry& geometry = arguments.geometry;
    int split = block_index(), worker = thread_index();
    const typename Geometry::Slab slab = {arguments.slabs_x.divmod(split) * kTapsX,
                                          arguments.slabs_y.divmod(split) * kTapsY,
                                          arguments.slabs_z.divmod(split)};
    const int vectors = arguments.block_vectors.value,
              vector = arguments.block_vectors.divmod(worker);
    const int channel = (arguments.channel_blocks.divmod(split) * vectors + vector) * kChannels;
    const bool works = worker < arguments.workers && channel < geometry.result_channels;

    // dw += x dy, over this worker's tiles.
    Sums sums = {};
    NO_UNROLL for (u32 number = split * arguments.workers + worker;
                   works && number < arguments.tiles;
                   number += arguments.splits * arguments.workers) {
      add_tile(arguments, geometry.tile(number), slab, channel, sums);
    }

    // A row of taps at a time, the workers share out the values to add up.
    Storage& shared = shared_storage<Storage>();
    UNROLL for (int j = 0; j < kTapsY; ++j) {
      if (j > 0) sync_block();  // The previous row has been added up.
      UNROLL for (int i = 0; i < kTapsX * kChannels; ++i) {
        shared.sums[i][thread_index()].store(sums[j][i / kChannels][i % kChannels]);
      }
      sync_block();  // Every worker's sums are there.
      NO_UNROLL for (int i = worker; works && i < kTapsX * kChannels; i += arguments.workers) {
        const int x = slab.x + i / kChannels, y = slab.y + j;
        if (x >= geometry.x.filter_taps || y >= geometry.y.filter_taps) break;
        float total = 0;
        NO_UNROLL for (int other = 0; other < arguments.workers; ++other) {
          total += shared.sums[i][other * vectors + vector].load();
        }
        const i64 tap = (slab.z * geometry.y.filter_taps + y) * geometry.x.filter_taps + x;
        const i64 value = tap * geometry.result_channels + channel + i % kChannels;
        arguments.partials.store(split * arguments.split_stride + value, total);
      }
    }
  }
};
