// The filter gradient of a convolution with few channels, on Hopper.
//
// It is (outputs) x (positions) by (positions) x (taps, channels), and the right operand lies in a
// halo. A strip is one row of the halo from each line of a window. Those lie evenly apart, so a
// strip is a single wgmma.
//
// A block takes 64 outputs and one slice of the filter, whose strips its warpgroups share out. It
// loops over many boxes, and its sums are among the splits that SumPartials adds.
#pragma once

#include "common/descriptor.cuh"
#include "common/gemm.cuh"
#include "conv/wgmma_halo/loaders.cuh"

template <class Config>
struct WgmmaHaloFilterGradient {
  using Element = typename Config::Element;
  static constexpr int kThreads = Config::warpgroups * kWarpgroup, kStages = Config::stages;
  using Loader = HaloLoader<Config, kThreads>;
  static constexpr int kTiles = Config::tiles, kColumns = Config::columns;
  static constexpr int kStrips = Config::strips;  // Of one warpgroup.
  static constexpr int kRowBytes = imax(Config::pixel_bytes, 16);

  struct Arguments {
    TensorMap gradient;
    typename Loader::Arguments input;
    Global<float> partials;
    i64 split_stride;
    Boxes<kTiles> boxes;
    FilterShape shape;
    FastDivmod panels, slices;
    int splits, slice_dilation;
    int strips, strip_step, line_step;  // The steps are in the halo, in bytes.
  };

  struct Storage {
    static constexpr bool kHasMoreAfter = true;  // A halo for each stage.
    Tile<64, kPanel> gradients[kStages][kTiles];
    Pipeline<kStages> pipeline;
  };

  using State = PipelineState<kStages>;
  using Sums = Fragment<kColumns>[kStrips];

  struct Work {
    int split, output, slice, first_strip;

    DEVICE explicit Work(const Arguments& arguments) : split(block_index()) {
      output = arguments.panels.divmod(split) * kPanel;
      slice = arguments.slices.divmod(split);
      first_strip = warp_index() / 4 * kStrips;
    }
  };

  static DEVICE u32 halo(const Arguments& arguments, State state) {
    return shared_start() + sizeof(Storage) + state.stage() * arguments.input.halo.bytes;
  }

  // Every thread takes part. It runs ahead of the products, by all stages but one.
  struct Producer {
    const Arguments& arguments;
    const Work& work;
    Loader loader{arguments.input};
    const int slice = work.slice * arguments.slice_dilation;
    int number = work.split;
    State state;
    Box box;

    DEVICE void fetch() {
      box = arguments.boxes.box(imin(number, arguments.boxes.count - 1));
      loader.fetch(box, slice);
    }

    DEVICE void fill_a_stage(Storage& shared) {
      if (number >= arguments.boxes.count) return;
      if (warp_index() == kThreads / kWarp - 1 && elect()) {
        shared.pipeline.producer_acquire(state);
        const u32 barrier = shared.pipeline.producer_expect(state, sizeof shared.gradients[0]);
        UNROLL for (int i = 0; i < kTiles; ++i) {
          const auto [x, y, z] = arguments.boxes.coordinates(box, i).at;
          shared.gradients[state.stage()][i].load(arguments.gradient, barrier, work.output, x, y,
                                                  z);
        }
      }
      loader.deposit(box, slice, halo(arguments, state), shared.pipeline, state);
      sync_warp();  // The next wgmma needs the lane that issued the copies.
      state.advance();
      number += arguments.splits;
      fetch();
    }
  };

  // Issues dW += dY^T X for one box. A strip past the last repeats it, and is not stored.
  static DEVICE void multiply(const Arguments& arguments, const Work& work, Storage& shared,
                              State state, bool add, Sums& sums) {
    const auto& boxes = arguments.boxes;
    const u64 windows =
        describe<kRowBytes, true>(halo(arguments, state), boxes.run_step, arguments.line_step);
    wgmma_fence();
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const auto gradient = shared.gradients[state.stage()][tile].columns();
      UNROLL for (int row = 0; row < 64; row += 16) {
        const u32 run = boxes.tiles[tile].offset + row / 8 * (u32(boxes.run_step) / 16);
        UNROLL for (int i = 0; i < kStrips; ++i) {
          const u32 strip = imin(work.first_strip + i, arguments.strips - 1) * arguments.strip_step;
          wgmma<Element, kColumns, true, true>(sums[i].values, gradient.descriptor(row),
                                               moved(windows, run + strip / 16),
                                               add || tile + row > 0);
        }
      }
    }
    wgmma_commit();
  }

  // Into the filter's own layout.
  static DEVICE void store(const Arguments& arguments, const Work& work, const Sums& sums) {
    constexpr int kPixelChannels = Config::pixel_bytes / 2;
    constexpr int kRowPixels = kRowBytes / Config::pixel_bytes;
    const FilterShape& shape = arguments.shape;
    const int first_output = work.output + warp_index() % 4 * 16;
    UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      UNROLL for (int i = 0; i < sums[0].kSize; ++i) {
        const int column = sums[0].first_column() + sums[0].column_step(i);
        const int input = column % kPixelChannels, pixel = column / kPixelChannels;
        const int x = (work.first_strip + strip) * kRowPixels + pixel % kRowPixels;
        const int tap = shape.tap_number({{x, pixel / kRowPixels, work.slice}});
        const int output = first_output + sums[0].row(sums[0].half(i));
        if (tap >= 0 && input < shape.inputs && output < shape.outputs) {
          const i64 first = work.split * arguments.split_stride;
          arguments.partials.store(first + shape.index(tap, input, output), sums[strip][i]);
        }
      }
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) shared.pipeline.initialise(Loader::kProducers + 1, kThreads / kWarp);
    sync_block();  // Nobody may use the pipeline before its barriers are initialised.
    const Work work(arguments);
    Producer producer{arguments, work};
    producer.fetch();
    NO_UNROLL for (int stage = 1; stage < kStages; ++stage) producer.fill_a_stage(shared);

    Sums sums;
    State state;
    NO_UNROLL for (int box = work.split; box < arguments.boxes.count; box += arguments.splits) {
      shared.pipeline.consumer_wait(state);
      multiply(arguments, work, shared, state, box > work.split, sums);
      wgmma_wait<1>();  // One box stays in flight, so the stage to release is the one before.
      if (box > work.split) shared.pipeline.consumer_release(state.previous());
      state.advance();
      producer.fill_a_stage(shared);
    }
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < kStrips; ++i) sums[i].pin();
    store(arguments, work, sums);
  }
};
