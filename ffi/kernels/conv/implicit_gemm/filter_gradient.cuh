// The filter gradient as a matrix product for Hopper: (taps, channels) x (pixels) x (outputs).
//
// Its rows come in blocks of one tap and one panel of channels, each gathered by TMA. The long sum
// over pixels is split between thread blocks, whose float32 partial sums SumPartials then adds.
// With a single split, the sums are the result.
#pragma once

#include "common/warp_specialisation.cuh"
#include "conv/implicit_gemm/mainloop.cuh"
#include "conv/implicit_gemm/padded_input.cuh"
#include "conv/implicit_gemm/tf32_product.cuh"

template <class Config>
struct FilterGradient {
  using Element = typename Config::Element;
  static constexpr int kRank = Config::rank, kStages = Config::stages, kBlocks = Config::blocks;
  static constexpr int kMode = Config::padding_mode;
  static constexpr int kTileBlocks = Config::warpgroups * kBlocks;
  static constexpr int kBlockRows = kPanelRowBytes / sizeof(Element);
  static constexpr int kPixels = Config::pixels, kChannels = Config::channels;
  using Block = WarpSpecialisation<Config::warpgroups, producer_registers(Config::warpgroups)>;
  static constexpr int kThreads = Block::kThreads;

  struct Arguments {
    WindowedInput<kRank, kMode> input;
    TensorMap output_gradient;              // Axes: channels, pixels.
    Global<typename Config::Sum> partials;  // (split, tap, channel, output)
    Windows<kRank> windows;
    FastDivmod row_tiles, channel_tiles, group_tiles, tap_blocks;
    int tiles, taps, steps, splits;
    int group_inputs, outputs;
  };

  using GradientTile = Tile<kPixels, kChannels / kBlockRows * kPanel>;
  using InputTile = Tile<kPixels, kTileBlocks * kPanel>;

  struct Storage {
    InputTile inputs[kStages];
    GradientTile gradients[kStages];
    Pipeline<kStages> pipeline;
  };

  struct Work {
    int first_block, output, group, split;
    int steps;

    DEVICE Work(const Arguments& arguments, int tile) {
      first_block = arguments.row_tiles.divmod(tile) * kTileBlocks;
      group = arguments.channel_tiles.divmod(tile);
      output = group * kChannels;
      arguments.group_tiles.divmod(group);
      split = tile;
      steps = ceil_div(arguments.steps - split, arguments.splits);
    }
  };

  // Each lane follows one block of rows.
  static DEVICE void produce(const Arguments& arguments, Storage& shared, int warp) {
    const int lane = lane_index();
    PipelineState<kStages> state;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      const int all_blocks = arguments.taps * arguments.tap_blocks.value;
      const int blocks = imin(kTileBlocks, all_blocks - work.first_block);
      int tap_index = work.first_block + lane;
      const int channel =
          work.group * arguments.group_inputs + arguments.tap_blocks.divmod(tap_index) * kBlockRows;
      const auto tap = arguments.windows.tap(tap_index);

      NO_UNROLL for (int step = 0; step < work.steps; ++step, state.advance()) {
        if (!fills_stage<kMode>(warp, state.stage())) continue;
        // The splits take turns, from the array's end, which the L2 cache is likely to hold.
        const int pixel = (arguments.steps - 1 - work.split - step * arguments.splits) * kPixels;
        const auto corner = arguments.windows.corner(pixel);
        const u32 barrier = shared.pipeline.full_barrier(state);
        shared.pipeline.producer_acquire(state);
        if (elect()) {
          shared.pipeline.producer_expect(state,
                                          blocks * InputTile::kPanelBytes + GradientTile::kBytes);
          UNROLL for (int i = 0; i < GradientTile::kPanels; ++i) {
            tma_load(shared.gradients[state.stage()].panel(i), arguments.output_gradient, barrier,
                     work.output + i * kBlockRows, pixel, 0, 0);
          }
        }
        if (lane < blocks) {
          const u32 panel = shared.inputs[state.stage()].panel(lane);
          if constexpr (kMode == kZeros) {
            tma_load_im2col(panel, arguments.input, barrier, channel, corner.at, corner.image,
                            tap.offset);
          } else {
            arguments.input.template load<kPixels>(panel, barrier, arguments.windows, channel,
                                                   pixel, tap, 0, 1);
          }
        }
        sync_warp();  // Keeps the lanes on one stage, or a late one could miss its phase.
      }
    }
  }

  // A warp stores 16 rows. Those past the filter's were never loaded, and mean nothing.
  static DEVICE void store(const Arguments& arguments, const Work& work,
                           const Fragment<kChannels>& sums, int block, int first_row) {
    int tap = work.first_block + block;
    const int first_channel = arguments.tap_blocks.divmod(tap) * kBlockRows + first_row;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int channel = first_channel + sums.row(half);
      const bool exists = tap < arguments.taps && channel < arguments.group_inputs;
      const i64 row = (i64(work.split) * arguments.taps + tap) * arguments.group_inputs + channel;
      sums.store_row_in_sectors(half, arguments.partials, row * arguments.outputs + work.output,
                                exists ? arguments.outputs - work.output : 0);
    }
  }

  // For each tile: dW = X^T dY, over this split's pixels.
  static DEVICE void consume(const Arguments& arguments, Storage& shared, int warp) {
    const int own_block = warp / 4 * kBlocks;
    auto inputs = [&](int stage, int i) { return shared.inputs[stage].columns(own_block + i); };
    auto gradients = [&](int stage, int) { return shared.gradients[stage].columns(); };

    Mainloop<Element, kBlocks, kChannels, kStages> mainloop;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      mainloop.template run<kPixels>(
          shared.pipeline, work.steps, inputs, gradients, [] {}, [](int) {});
      UNROLL for (int i = 0; i < kBlocks; ++i) {
        store(arguments, work, mainloop.sums[i], own_block + i, warp % 4 * 16);
      }
    }
  }

  // Each warp takes one block of rows.
  static DEVICE void consume_tf32(const Arguments& arguments, Storage& shared, int warp) {
    static_assert(kBlocks == 4);
    PipelineState<kStages> state;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      Fragment<kChannels> sums[2] = {};
      NO_UNROLL for (int step = 0; step < work.steps; ++step, state.advance()) {
        shared.pipeline.consumer_wait(state);
        add_tf32_product<kPixels>(sums, shared.inputs[state.stage()], warp,
                                  shared.gradients[state.stage()]);
        shared.pipeline.consumer_release_after_loads(state);
      }
      UNROLL for (int i = 0; i < 2; ++i) store(arguments, work, sums[i], warp, 16 * i);
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) shared.pipeline.initialise(1, Block::kConsumerWarps);
    sync_block();  // Nobody may use the pipeline before its barriers are initialised.
    Block::run([&] { produce(arguments, shared, 0); },
               [&](int warp) {
                 if constexpr (kMode != kZeros) produce(arguments, shared, 1 + warp);
               },
               [&](int warp) {
                 if constexpr (is_same<Element, float>) {
                   consume_tf32(arguments, shared, warp);
                 } else {
                   consume(arguments, shared, warp);
                 }
               });
  }
};
