// Depthwise convolution and its input gradient, in float32 arithmetic.
//
// Neighbouring threads take neighbouring channels, so they read and write whole lines of memory,
// and the cache holds what their tiles share. Nothing passes through shared memory.
#pragma once

#include "conv/depthwise/thread_tile.cuh"
#include "conv/epilogue.cuh"

template <class Config>
struct Depthwise {
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  using Geometry = ThreadTile<Config>;
  using Values = typename Geometry::Values;
  static constexpr int kThreads = 128, kResidentBlocks = Config::resident_blocks;
  static constexpr int kChannels = Config::channels;
  static constexpr int kTapsX = Config::taps_x, kTapsY = Config::taps_y;

  struct Arguments {
    Global<Element> input, filter;
    Epilogue<Config> epilogue;
    Global<Result> output;
    Geometry geometry;
    FastDivmod vectors;  // Of channels, in one pixel of the result.
    // With a channel multiplier, the forward reads each channel for several results, and the input
    // gradient sums several channels into one.
    FastDivmod copies;
    int summed;
    int tiles;
  };

  struct Storage {};

  using Sums = float[Config::height][Config::width][kChannels];

  using Side = typename Epilogue<Config>::Side;
  using Sides = PackedVector<Side, kChannels>[Config::height][Config::width];

  static DEVICE void add_slab(const Arguments& arguments, const typename Geometry::Tile& tile,
                              const typename Geometry::Slab& slab, int input_channel,
                              int filter_channel, Sums& sums) {
    const Geometry& geometry = arguments.geometry;
    float weights[kTapsY][kTapsX][kChannels];
    geometry.load_slab(arguments.filter, tile, slab, filter_channel,
                       geometry.result_channels * arguments.summed, weights);
    geometry.for_windows(arguments.input, tile, slab, input_channel,
                         [&](int row, int column, int j, int i, const Values& values) {
                           float* sum = sums[row][column];
                           UNROLL for (int c = 0; c < kChannels; ++c) {
                             sum[c] = multiply_add(values[c], weights[j][i][c], sum[c]);
                           }
                         });
  }

  static DEVICE void finish(const Arguments& arguments, const typename Geometry::Tile& tile,
                            int channel, const Sides& sides, Sums& sums) {
    auto for_sums = [&](auto visit) {
      UNROLL for (int i = 0; i < Config::height * Config::width; ++i) {
        const int row = i / Config::width, column = i % Config::width;
        UNROLL for (int c = 0; c < kChannels; ++c) {
          visit(sums[row][column][c], c, sides[row][column][c]);
        }
      }
    };
    auto store = [&](int row, int column, Cursor<Result> place, bool exists) {
      const auto rounded = PackedVector<Result, kChannels>::rounding(sums[row][column]);
      if (exists) place.store(0, rounded);
    };

    const auto& epilogue = arguments.epilogue;
    if (!epilogue.is_identity()) {
      const auto own = epilogue.template for_channels<kChannels>(channel);
      for_sums([&](float& sum, int c, float side) { own.add(sum, c, side); });
      if constexpr (Epilogue<Config>::kSaves) {
        arguments.geometry.for_results(epilogue.preactivation, tile, channel, store);
      }
      for_sums([&](float& sum, int c, float side) { own.activate(sum, c, side); });
    }
    arguments.geometry.for_results(arguments.output, tile, channel, store);
  }

  static DEVICE void run(const Arguments& arguments) {
    const auto [number, vector] = grid_position<kThreads>(arguments.vectors);
    if (number >= arguments.tiles) return;
    const auto tile = arguments.geometry.tile(number);
    const int channel = vector * kChannels, source = arguments.copies.quotient(channel);

    // The side operand's loads start first, so that they are in flight with the windows'.
    Sides sides = {};
    if constexpr (Epilogue<Config>::kHasSide) {
      arguments.geometry.for_results(arguments.epilogue.side, tile, channel,
                                     [&](int row, int column, Cursor<Side> place, bool exists) {
                                       sides[row][column] =
                                           PackedVector<Side, kChannels>::load(place, 0, exists);
                                     });
    }

    // y += x w, a slab of taps at a time.
    Sums sums = {};
    if constexpr (Config::one_slab) {
      add_slab(arguments, tile, {}, source, channel, sums);
    } else {
      NO_UNROLL for (int term = 0; term < arguments.summed; ++term) {
        NO_UNROLL for (int z = 0; z < tile.z.taps; ++z) {
          NO_UNROLL for (int y = 0; y < tile.y.taps; y += kTapsY) {
            NO_UNROLL for (int x = 0; x < tile.x.taps; x += kTapsX) {
              add_slab(arguments, tile, {x, y, z}, source * arguments.summed + term,
                       channel * arguments.summed + term, sums);
            }
          }
        }
      }
    }
    finish(arguments, tile, channel, sides, sums);
  }
};
