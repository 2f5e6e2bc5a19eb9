// The filter gradient as a matrix product for Hopper: (taps, channels) x (pixels) x (outputs).
//
// Its rows come in blocks of one tap and one panel of channels, each gathered by TMA. The long sum
// over pixels is split between thread blocks, whose float32 partial sums SumPartials then adds.
#pragma once

#include "common/roles.cuh"
#include "conv/implicit_gemm/mainloop.cuh"
#include "conv/implicit_gemm/tf32_product.cuh"
#include "conv/implicit_gemm/windows.cuh"

template <class Config>
struct FilterGradient {
  using Element = typename Config::Element;
  static constexpr int kRank = Config::rank, kStages = Config::stages, kBlocks = Config::blocks;
  static constexpr int kTileBlocks = Config::warpgroups * kBlocks;
  static constexpr int kBlockRows = kPanelRowBytes / sizeof(Element);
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

  using GradientTile = Tile<kPixels, kChannels / kBlockRows * kPanel>;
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
                          arguments.tap_blocks.take_remainder(tap_index) * kBlockRows;
      const auto tap = arguments.windows.tap(tap_index);

      NO_UNROLL for (int step = 0; step < work.steps; ++step) {
        const int pixel = (work.first_step + step) * kPixels;
        const auto corner = arguments.windows.corner(pixel);
        const u32 barrier = shared.ring.barrier(slot);
        shared.ring.acquire(slot);
        if (elect()) {
          shared.ring.expect(slot, blocks * InputTile::kPanelBytes + GradientTile::kBytes);
          UNROLL for (int i = 0; i < GradientTile::kPanels; ++i) {
            tma_load(shared.gradients[slot.stage()].panel(i), arguments.output_gradient, barrier,
                     work.output + i * kBlockRows, pixel, 0, 0);
          }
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

  // A warp stores 16 rows. Those past the filter's were never loaded, and mean nothing.
  static DEVICE void store(const Arguments& arguments, const Work& work,
                           const Fragment<kChannels>& sums, int block, int first_row) {
    int tap = work.first_block + block;
    const int first_channel = arguments.tap_blocks.take_remainder(tap) * kBlockRows + first_row;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int channel = first_channel + sums.row(half);
      if (tap >= arguments.taps || channel >= arguments.group_inputs) continue;
      const i64 row = (i64(work.split) * arguments.taps + tap) * arguments.group_inputs + channel;
      sums.store_row(half, arguments.partials, row * arguments.outputs + work.output,
                     arguments.outputs - work.output);
    }
  }

  static DEVICE void compute(const Arguments& arguments, Storage& shared, int warp) {
    const int own_block = warp / 4 * kBlocks;
    auto inputs = [&](int stage, int i) { return shared.inputs[stage].columns(own_block + i); };
    auto gradients = [&](int stage, int) { return shared.gradients[stage].columns(); };

    TileProduct<Element, kBlocks, kChannels, kStages> product;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      product.template compute<kPixels>(shared.ring, work.steps, inputs, gradients);
      UNROLL for (int i = 0; i < kBlocks; ++i) {
        store(arguments, work, product.sums[i], own_block + i, warp % 4 * 16);
      }
    }
  }

  // Each warp takes one block of rows.
  static DEVICE void compute_tf32(const Arguments& arguments, Storage& shared, int warp) {
    static_assert(kBlocks == 4);
    Slot<kStages> slot;
    for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
      const Work work(arguments, tile);
      Fragment<kChannels> sums[2] = {};
      NO_UNROLL for (int step = 0; step < work.steps; ++step, slot.advance()) {
        shared.ring.wait(slot);
        add_tf32_product<kPixels>(sums, shared.inputs[slot.stage()], warp,
                                  shared.gradients[slot.stage()]);
        shared.ring.release_after_loads(slot);
      }
      UNROLL for (int i = 0; i < 2; ++i) store(arguments, work, sums[i], warp, 16 * i);
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) shared.ring.initialise(1, Block::kComputeWarps);
    sync_block();
    Block::run([&] { load(arguments, shared); },
               [&](int warp) {
                 if constexpr (is_same<Element, float>) {
                   compute_tf32(arguments, shared, warp);
                 } else {
                   compute(arguments, shared, warp);
                 }
               });
  }
};
