// Moves a filter into the order in which HaloConvolution reads it, and HaloFilterGradient's sums
// back into a filter's order. A thread writes one element.
//
// A folded window holds the windows of several results. Its tap k is the filter's tap t for result
// f of the fold if  t * dilation == first + k * per_tap + f * per_result.
#pragma once

#include "conv/halo/halo.cuh"

template <class Config>
struct PackFilter {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256, kPerWord = 4 / sizeof(Element);

  struct Axis {
    FastDivmod dilation;
    int taps, first, per_tap, per_result;
  };

  struct Arguments {
    Global<Element> filter, packed;
    Axis axes[3];
    Extents taps, slabs, fold;
    FastDivmod column_tiles, steps, passes, group_warps;
    FastDivmod unit_elements, group_units, group_results;
    int groups, group_channels, elements;
    int tap_stride, channel_stride, group_stride, result_stride;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const int index = block_index() * kThreads + thread_index();
    if (index >= arguments.elements) return;
    const int word = index / kPerWord, lane = word / 2 % kWarp;
    int group = word / (2 * kWarp);
    const int column_tile = arguments.column_tiles.divmod(group);
    const int step = arguments.steps.divmod(group);
    int chunk = arguments.passes.divmod(group);
    const int warp = arguments.group_warps.divmod(group);

    int depth = (8 * step + word % 2 * 4 + lane % 4) * kPerWord + index % kPerWord;
    const int in_unit = arguments.unit_elements.divmod(depth);
    const int unit = arguments.group_units.divmod(depth);
    Point tap = arguments.taps.take(depth);
    tap = tap + arguments.taps.corner(arguments.slabs.take(chunk));
    int channel = (chunk * arguments.group_units.value + unit) * arguments.unit_elements.value;
    if constexpr (Config::toeplitz) {
      tap.at[0] = 8 * tap.at[0] + in_unit;
    } else {
      channel += in_unit;
    }

    int column = (warp * arguments.column_tiles.value + column_tile) * 8 + lane / 4;
    const int result = arguments.group_results.divmod(column);
    const Point fold = arguments.fold.take(column);
    bool exists =
        depth == 0 && column == 0 && channel < arguments.group_channels && group < arguments.groups;
    u32 source = 0;
    UNROLL for (int i = 2; i >= 0; --i) {
      const Axis& axis = arguments.axes[i];
      int own = axis.first + tap.at[i] * axis.per_tap + fold.at[i] * axis.per_result;
      exists = exists && own >= 0 && axis.dilation.divmod(own) == 0 && own < axis.taps;
      source = source * axis.taps + own;
    }
    source = source * arguments.tap_stride + channel * arguments.channel_stride +
             group * arguments.group_stride + result * arguments.result_stride;
    auto value = PackedVector<Element, 1>::load(arguments.filter, source, exists);
    round_operands<Element>(value.words);
    arguments.packed.store(index, value);
  }
};

template <class Config>
struct UnpackFilter {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256;

  struct Axis {
    FastDivmod per_tap;
    int dilation, per_result;
  };

  struct Arguments {
    Global<float> sums;  // (group, pass, row, column)
    Global<Element> filter;
    Axis axes[3];
    Extents filter_taps, taps, slabs, fold;
    FastDivmod group_results, groups, group_channels, pass_channels;
    int passes, rows, columns, elements;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const int index = block_index() * kThreads + thread_index();
    if (index >= arguments.elements) return;
    int rest = index;
    const int result = arguments.group_results.divmod(rest);
    const int group = arguments.groups.divmod(rest);
    int chunk = arguments.group_channels.divmod(rest);
    const int channel = arguments.pass_channels.divmod(chunk);
    const Point own = arguments.filter_taps.point(rest);

    float sum = 0;
    for (int folded = 0; folded < arguments.fold.volume(); ++folded) {
      const Point fold = arguments.fold.point(folded);
      int pass = chunk, row = 0;
      UNROLL for (int i = 2; i >= 0; --i) {
        const Axis& axis = arguments.axes[i];
        int tap = axis.per_tap.quotient(own.at[i] * axis.dilation - fold.at[i] * axis.per_result);
        row = row * arguments.taps.of[i].value + arguments.taps.of[i].divmod(tap);
        pass = pass * arguments.slabs.of[i].value + tap;
      }
      row = row * arguments.pass_channels.value + channel;
      const i64 line = (i64(group) * arguments.passes + pass) * arguments.rows + row;
      sum += arguments.sums.load(line * arguments.columns + folded * arguments.group_results.value +
                                 result);
    }
    arguments.filter.store(index, PackedVector<Element, 1>::rounding(&sum));
  }
};
