// The backward of a small depthwise filter and its activation, all but the input gradient:
//
//   z = x * w + bias      dz = dy slope(z)      dw += x dz      dbias += dz
//
// It is the filter gradient's kernel, which here works out dz from the windows that it has loaded.
// The bias's sums follow the filter's, like one more tap.
#pragma once

#include "conv/depthwise/filter_gradient.cuh"
#include "conv/epilogue.cuh"

template <class Config>
struct DepthwiseFusedBackward : DepthwiseFilterGradient<Config> {
  using Base = DepthwiseFilterGradient<Config>;
  using Element = typename Config::Element;
  using Values = typename Base::Values;
  using Taps = typename Base::Sums;
  using Channels = typename Epilogue<Config>::template Channels<Config::channels>;
  static constexpr int kChannels = Config::channels;

  struct Arguments {
    typename Base::Arguments common;
    Global<Element> filter;
    Epilogue<Config> epilogue;  // Its activation multiplies the side operand by the slope.
    Global<Element> preactivation_gradient;
  };

  static DEVICE void add_tile(const Arguments& arguments, const typename Base::Geometry::Tile& tile,
                              int channel, const Taps& weights, const Channels& epilogue,
                              Taps& filter_sums, float (&bias_sums)[kChannels]) {
    const auto& common = arguments.common;
    const int source = common.copies.quotient(channel);
    Values dy[Config::height][Config::width];
    common.geometry.for_results(common.output_gradient, tile, channel,
                                [&](int row, int column, Cursor<Element> place, bool exists) {
                                  dy[row][column] = Values::load(place, 0, exists);
                                });

    // z = x * w. Windows that overlap share their registers.
    float z[Config::height][Config::width][kChannels] = {};
    Values windows[Config::height][Config::width][Config::taps_y][Config::taps_x] = {};
    common.geometry.for_windows(common.input, tile, {}, source,
                                [&](int row, int column, int j, int i, const Values& x) {
                                  windows[row][column][j][i] = x;
                                  float* sum = z[row][column];
                                  UNROLL for (int c = 0; c < kChannels; ++c) {
                                    sum[c] = multiply_add(x[c], weights[j][i][c], sum[c]);
                                  }
                                });

    auto finish = [&](int row, int column, Cursor<Element> place, bool exists) {
      // dz takes z's place. Past the edge dy is zero, and the slope may be anything.
      float* dz = z[row][column];
      UNROLL for (int c = 0; c < kChannels; ++c) {
        epilogue.add(dz[c], c);
        epilogue.activate(dz[c], c, dy[row][column][c]);
        dz[c] = dy[row][column][c] == 0 ? 0 : dz[c];
        // dbias += dz and dw += x dz.
        bias_sums[c] += dz[c];
        UNROLL for (int tap = 0; tap < Config::taps_y * Config::taps_x; ++tap) {
          const int j = tap / Config::taps_x, i = tap % Config::taps_x;
          float& sum = filter_sums[j][i][c];
          sum = multiply_add(windows[row][column][j][i][c], dz[c], sum);
        }
      }
      const auto rounded = Values::rounding(dz);
      if (exists) place.store(0, rounded);
    };
    common.geometry.for_results(arguments.preactivation_gradient, tile, channel, finish);
  }

  static DEVICE void run(const Arguments& arguments) {
    const auto& common = arguments.common;
    const auto work = Base::find_work(common);
    const int channel = work.exists ? work.channel : 0;
    Taps weights;
    common.geometry.load_slab(arguments.filter, common.geometry.tile(0), {}, channel,
                              common.geometry.result_channels, weights);
    const Channels epilogue = arguments.epilogue.template for_channels<kChannels>(channel);

    Taps filter_sums = {};
    float bias_sums[1][kChannels] = {};
    Base::for_tiles(common, work, [&](const auto& tile) {
      add_tile(arguments, tile, channel, weights, epilogue, filter_sums, bias_sums[0]);
    });
    Base::add_up(common, work, filter_sums);
    sync_block();  // The filter's last row has been added up.
    Base::add_up_row(common, work, bias_sums, Config::taps_y * Config::taps_x, 1);
  }
};
