// The filter gradient as a matrix product for Hopper: (taps, channels) x (pixels) x (outputs).
//
// Its rows come in blocks of one tap and 64 channels, each gathered by TMA. The long sum over
// pixels is split between thread blocks, whose float32 partial sums SumPartials then adds.
#pragma once

#include "common/roles.cuh"
#include "conv/mainloop.cuh"
#include "conv/windows.cuh"

template <class Config>
struct FilterGradient {
  using Element = typename Config::Element;
  static constexpr int kRank = Config::rank, kStages = Config::stages, kBlocks = Config::blocks;
  static constexpr int kTileBlocks = Config::warpgroups * kBlocks;
  static constexpr int kPixels = Config::pixels, kChannels = Config::channels;
  using Block = Roles<Config::warpgroups, Config::warpgroups == 2 ? 40 : 32>;
  static constexpr int kThreads = Block::kThreads;

  struct Arguments {
    TensorMap input;            // im2col.
    TensorMap output_gradient;  // Axes: channels, pixels.
    Global<float> partials;     // (split, tap, channel, output)
    Windows<kRank> windows;
    Divisor row_tiles, channel_tiles, group_tiles, tap_blocks;
    int tiles, taps, steps, split_steps;
    int group_inputs, outputs;
  };

  using GradientTile = Tile<kPixels, kChannels>;
  using InputTile = Tile<kPixels, kTileBlocks * kPanel>;

  struct Storage {
    InputTile inputs[kStages];
    GradientTile gradients[kStages];
    Ring<kStages> ring;
  };

  struct Work {
    int first_block, output, group, split;
    int first_step, steps;

    DEVICE Work(const Arguments& arguments, int tile) {
      first_block = arguments.row_tiles.take_remainder(tile) * kTileBlocks;
      group = arguments.channel_tiles.take_remainder(tile);
      output = group * kChannels;
      arguments.group_tiles.take_remainder(group);
      split = tile;
      first_step = split * arguments.split_steps;
      steps = smaller(arguments.split_steps, arguments.steps - first_step);
    }
  };

  // Each lane follows one block of rows.
  static DEVICE void load(const Arguments& arguments, Storage& shared) {
    const int lane = lane_index();
    Slot<kStages> slot;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      const int all_blocks = arguments.taps * arguments.tap_blocks.value;
      const int blocks = smaller(kTileBlocks, all_blocks - work.first_block);
      int tap_index = work.first_block + lane;
      const int channel = work.group * arguments.group_inputs +
                          arguments.tap_blocks.take_remainder(tap_index) * kPanel;
      const auto tap = arguments.windows.tap(tap_index);

      NO_UNROLL for (int step = 0; step < work.steps; ++step) {
        const int pixel = (work.first_step + step) * kPixels;
        const auto corner = arguments.windows.corner(pixel);
        const u32 barrier = shared.ring.barrier(slot);
        shared.ring.acquire(slot);
        if (elect()) {
          shared.ring.expect(slot, blocks * InputTile::kPanelBytes + GradientTile::kBytes);
          shared.gradients[slot.stage()].load(arguments.output_gradient, barrier, work.output,
                                              pixel, 0, 0);
        }
        if (lane < blocks) {
          tma_load_im2col(shared.inputs[slot.stage()].panel(lane), arguments.input, barrier,
                          channel, corner.at, corner.image, tap.offset);
        }
        sync_warp();
        slot.advance();
      }
    }
  }

  static DEVICE void compute(const Arguments& arguments, Storage& shared, int warp) {
    const int own_block = warp / 4 * kBlocks;
    auto inputs = [&](int stage, int i) { return shared.inputs[stage].columns(own_block + i); };
    auto gradients = [&](int stage) { return shared.gradients[stage].columns(); };

    TileProduct<Element, kBlocks, kChannels, kStages> product;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      product.template compute<kPixels>(shared.ring, work.steps, inputs, gradients);

      // Blocks past the last tap were never loaded, and their sums mean nothing.
      UNROLL for (int i = 0; i < kBlocks; ++i) {
        int tap = work.first_block + own_block + i;
        const int first_channel = arguments.tap_blocks.take_remainder(tap) * kPanel + warp % 4 * 16;
        UNROLL for (int half = 0; half < 2; ++half) {
          const int channel = first_channel + product.sums[i].row(half);
          if (tap >= arguments.taps || channel >= arguments.group_inputs) continue;
          const i64 row =
              (i64(work.split) * arguments.taps + tap) * arguments.group_inputs + channel;
          store_row(product.sums[i], half, arguments.partials,
                    row * arguments.outputs + work.output, arguments.outputs - work.output);
        }
      }
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) shared.ring.initialise(1, Block::kComputeWarps);
    sync_block();
    Block::run([&] { load(arguments, shared); },
               [&](int warp) { compute(arguments, shared, warp); });
  }
};
