// Convolution as a matrix product for Hopper: (pixels) x (taps, channels) x (output channels).
//
// TMA gathers the windows of a tile of pixels, one tap and 128 bytes of channels at a time, so
// the left matrix never exists. The input gradient is the same product with the filter transposed.
// With a stride it is launched once per phase, on that phase's taps and pixels.
//
// Or the taps share a patch of the input: see patches.cuh. Pixels are then numbered box by box, and
// those past the array's edges count too.
//
// Too few tiles to fill the GPU are split by input channels. Each split then stores float32 partial
// sums, and SumPartials adds them.
//
// FP8 operands come with a scale for each image and each output channel.
#pragma once

#include "common/staging.cuh"
#include "common/warp_specialisation.cuh"
#include "conv/channel_pass/staged.cuh"
#include "conv/fragment_epilogue.cuh"
#include "conv/implicit_gemm/mainloop.cuh"
#include "conv/implicit_gemm/patches.cuh"

template <class Config>
struct ImplicitGemm {
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  static constexpr int kRank = Config::rank, kStages = Config::stages, kBlocks = Config::blocks;
  static constexpr int kPixels = 2 * kBlocks * 64, kChannels = Config::channels;
  static constexpr int kMode = Config::padding_mode;
  static constexpr bool kTransposed = Config::transposed;
  static constexpr int kDepth = kPanelRowBytes / sizeof(Element);
  // If not zero, a tile has this many steps, and a block loads its slice of the filter only once.
  static constexpr int kHeldSteps = Config::held_steps;
  static constexpr bool kPatches = Config::patch_rows > 0;
  // The padding of the producer's own copies. With other than zeros, all its threads take part.
  static constexpr int kGatherMode = kPatches ? kZeros : kMode;
  using Block = WarpSpecialisation<2, Config::has_prologue ? 72 : producer_registers(2)>;
  static constexpr int kThreads = Block::kThreads;

  struct Arguments {
    WindowedInput<kRank, kMode> input;
    TensorMap filter;  // Axes: outputs, inputs, taps, as the forward sees them.
    TensorMap output_tiles[1 + Epilogue<Config>::kSaves];  // By `Stored`.
    Global<Result> output;
    Epilogue<Config> epilogue;
    Windows<kRank> windows;
    Placement<kRank> filter_taps, output_pixels;
    FastDivmod channel_tiles, group_tiles;
    int tiles, pixels, taps;
    int group_inputs;  // Channels summed over.
    int outputs;       // Channels of the result.
    ChannelPass<Config> pass;
    Runs runs;
    int image_pixels;
    Global<float> image_scales, channel_scales;  // Only with FP8 operands.
    PatchShape patch;
    FastDivmod split_tiles;
    int split_inputs, split_stride;  // A split's channels, and its results.
    int outer_size;                  // Of the input.
  };

  using InputTile = Tile<kPatches ? Config::patch_rows : kPixels, kPanel>;
  using FilterTile = Tile<kTransposed ? kChannels : kPanel, kTransposed ? kPanel : kChannels>;

  struct Storage {
    InputTile inputs[kPatches ? kPatchStages : kStages];
    FilterTile filters[kHeldSteps ? kHeldSteps : kStages];
    EpilogueStaging<Config::staging_panels> staging[Block::kConsumerWarps];
    Pipeline<kStages> pipeline;
    PatchBarriers patch_barriers;

    DEVICE FilterTile& filter(int stage, int step) { return filters[kHeldSteps ? step : stage]; }
  };

  struct Work {
    int channel_tile, first_pixel;
    bool is_first;      // It is the block's first tile.
    Runs::Place place;  // Only with a channel pass.
    int split;
  };

  // The channels of its group that a tile sums over.
  static DEVICE Range inputs_of(const Arguments& arguments, const Work& work) {
    if constexpr (!Config::split) return {0, arguments.group_inputs};
    const int first = work.split * arguments.split_inputs;
    return {first, imin(first + arguments.split_inputs, arguments.group_inputs)};
  }

  // Of `all` its taps, or its planes of taps, those that it sums over.
  static DEVICE Range taps_of(const Arguments& arguments, const Work& work, int all) {
    if constexpr (!Config::skips_taps) return {0, all};
    const auto& windows = arguments.windows;
    const int first = kPatches ? work.first_pixel / kPixels : work.first_pixel;
    const int last = kPatches ? first : first + kPixels - 1;
    const Range outer = windows.outer_taps_inside(first, last, arguments.outer_size);
    const int inner = windows.axes[kRank - 1].taps.quotient(all);
    return {outer.begin * inner, outer.end * inner};
  }

  // Calls visit(work) for each of the block's tiles. They count from the array's end. XLA's kernels
  // run from its start, so the L2 cache holds the end of what they wrote, and they find there the
  // start of this kernel's result.
  template <class Visit>
  static DEVICE void for_tiles(const Arguments& arguments, Visit visit) {
    if constexpr (Config::has_pass) {
      // A block keeps to its channels, and each image starts a new tile.
      const Runs& runs = arguments.runs;
      int worker = block_index();
      const int channel_tile = arguments.channel_tiles.divmod(worker);
      bool is_first = true;
      for (auto place = runs.start(worker); runs.exists(place); place = runs.next(place)) {
        const int within = (runs.image_tiles - 1 - place.tile) * kPixels;
        visit({channel_tile, runs.image(place) * arguments.image_pixels + within, is_first, place});
        is_first = false;
      }
    } else {
      for (int tile = block_index(); tile < arguments.tiles; tile += block_count()) {
        int split = tile;
        int pixel_tile = Config::split ? arguments.split_tiles.divmod(split) : tile;
        const int channel_tile = arguments.channel_tiles.divmod(pixel_tile);
        const int first_pixel = ((arguments.pixels - 1) / kPixels - pixel_tile) * kPixels;
        visit({channel_tile, first_pixel, tile == block_index(), {}, split});
      }
    }
  }

  // Each stage gets the filter's slice for one tap, and without patches the windows' pixels for it.
  static DEVICE void produce(const Arguments& arguments, Storage& shared, int warp) {
    const auto& windows = arguments.windows;
    PipelineState<kStages> state;
    for_tiles(arguments, [&](const Work& work) {
      int group = work.channel_tile;
      const int output = group * kChannels;
      const int output_in_group = arguments.group_tiles.divmod(group) * kChannels;
      const auto corner = windows.corner(work.first_pixel);
      const bool with_filter = !kHeldSteps || work.is_first;
      const int bytes = !kPatches * InputTile::kBytes + with_filter * FilterTile::kBytes;

      // Taps run fastest, so that they find each other's pixels in the L2 cache.
      const Range inputs = inputs_of(arguments, work),
                  taps = taps_of(arguments, work, arguments.taps);
      int step = 0;
      NO_UNROLL for (int channel = inputs.begin; channel < inputs.end; channel += kDepth) {
        const int input = group * arguments.group_inputs + channel;
        NO_UNROLL for (int index = taps.begin; index < taps.end; ++index, ++step, state.advance()) {
          if (!fills_stage<kGatherMode>(warp, state.stage())) continue;
          const auto tap = windows.tap(index);
          const int filter_tap = arguments.filter_taps.of(index, windows, &Axis::taps);
          const u32 tile = shared.inputs[kPatches ? 0 : state.stage()].panel(0);
          const u32 barrier = shared.pipeline.full_barrier(state);
          const bool leads = kGatherMode == kZeros || lane_index() == 0;
          shared.pipeline.producer_acquire(state);
          if (leads) shared.pipeline.producer_expect(state, bytes);
          if constexpr (!kPatches && kMode == kZeros) {
            tma_load_im2col(tile, arguments.input, barrier, input, corner.at, corner.image,
                            tap.offset);
          } else if constexpr (!kPatches) {
            sync_warp();  // Keeps the lanes on one stage, or a late one could miss its phase.
            arguments.input.template load<kPixels>(tile, barrier, windows, input, work.first_pixel,
                                                   tap, lane_index(), kWarp);
          }
          // Either way round, the filter tile is a run of boxes of 64 rows.
          FilterTile& filter = shared.filter(state.stage(), step);
          UNROLL for (int i = 0; leads && with_filter && i < kChannels; i += kPanel) {
            tma_load(filter.panel(0, i), arguments.filter, barrier,
                     kTransposed ? input : output + i, kTransposed ? output_in_group + i : channel,
                     filter_tap, 0);
          }
        }
      }
    });
  }

  static DEVICE void produce_patches(const Arguments& arguments, Storage& shared, int thread) {
    PatchLoader<Config> loader = {arguments.input, arguments.windows,     arguments.patch,
                                  shared.inputs,   shared.patch_barriers, thread};
    if (thread > 0 && !loader.kNeedsWarps) return;
    for_tiles(arguments, [&](const Work& work) {
      const int first = arguments.group_tiles.quotient(work.channel_tile) * arguments.group_inputs;
      const Range inputs = inputs_of(arguments, work);
      const Range planes =
          taps_of(arguments, work, kRank > 2 ? arguments.windows.axes[kRank - 1].taps.value : 1);
      NO_UNROLL for (int channel = inputs.begin; channel < inputs.end; channel += kDepth) {
        loader.load(work.first_pixel / kPixels, first + channel, planes);
      }
    });
  }

  // For each tile: Y = sum over taps and channels of X W, then the epilogue and the stores.
  static DEVICE void consume(const Arguments& arguments, Storage& shared, int warp) {
    const int first_row = warp / 4 * kBlocks * 64;
    auto& staging = shared.staging[warp];
    PatchReader<Config, InputTile> patches = {arguments.windows, arguments.patch, shared.inputs,
                                              shared.patch_barriers.pipeline};
    auto inputs = [&](int stage, int i) {
      if constexpr (kPatches) {
        return patches.rows(first_row + 64 * i);
      } else {
        return shared.inputs[stage].rows(first_row + 64 * i);
      }
    };
    auto filter = [&](int stage, int step) {
      if constexpr (kTransposed) {
        return shared.filter(stage, step).rows();
      } else {
        return shared.filter(stage, step).columns();
      }
    };

    Mainloop<Element, kBlocks, kChannels, kStages, Config::ragged_depth> mainloop;
    mainloop.last_depth = ceil_div(arguments.group_inputs % kDepth * kPanel, kDepth);
    int next_panel = 0, worker = block_index();
    StagedPass<Config, kBlocks, kChannels> pass(arguments.pass, arguments.output, staging,
                                                arguments.channel_tiles.divmod(worker) * kChannels);
    for_tiles(arguments, [&](const Work& work) {
      // With a pass it never changes. The shuffle keeps the compiler from holding all that follows
      // from it.
      const int channel =
          (Config::has_pass ? uniform(work.channel_tile) : work.channel_tile) * kChannels;
      const int taps = taps_of(arguments, work, arguments.taps).size();
      const int summed = inputs_of(arguments, work).size(), steps = taps * ceil_div(summed, kDepth);
      mainloop.full_steps = taps * (summed / kDepth);
      const int first_pixel = work.first_pixel + first_row + warp % 4 * 16;
      auto pixel_of = [&](int block, int row) {
        const int pixel = first_pixel + 64 * block + row;
        const int end = Config::has_pass
                            ? (arguments.runs.image(work.place) + 1) * arguments.image_pixels
                            : arguments.pixels;
        return kPatches || pixel < end ? output_pixel(arguments, pixel) : -1;
      };
      auto row_start = [&](int block, int row) {
        return i64(pixel_of(block, row)) * arguments.outputs + channel;
      };
      auto store = [&](Stored which) {
        const auto output = which == kResult ? arguments.output : arguments.epilogue.preactivation;
        if constexpr (Config::has_pass) {
          pass.begin(mainloop.sums, pixel_of, arguments.runs, work.place, warp,
                     Block::kConsumerWarps);
          if constexpr (!Config::defers_pass) pass.finish();
        }
        UNROLL for (int i = 0; !Config::has_pass && i < kBlocks; ++i) {
          const auto& sums = mainloop.sums[i];
          auto own_start = [&](int row) { return row_start(i, row); };
          if constexpr (is_same<Result, float>) {
            const i64 skipped = Config::split ? i64(work.split) * arguments.split_stride : 0;
            store_float32(output, skipped, sums, own_start, arguments.outputs - channel);
          } else if constexpr (Config::scattered) {
            scatter(output, staging.panels[0], sums, own_start, arguments.outputs - channel);
          } else {
            staging.template send<Result>(sums, next_panel, [&](u32 from, int column) {
              store_panel(arguments, which, from, channel + column, first_pixel + 64 * i);
            });
          }
        }
      };

      FragmentEpilogue<Config, kBlocks, kChannels, decltype(row_start)> epilogue(
          arguments.epilogue, staging, channel, arguments.outputs, row_start);
      if constexpr (kPatches) patches.begin_tile();
      auto before = [&] {
        if constexpr (Config::defers_pass) pass.fetch();
      };
      mainloop.template run<kPanel>(shared.pipeline, steps, inputs, filter, before, [&](int step) {
        if constexpr (kPatches) patches.end_step(step, steps);
        if constexpr (Config::defers_pass) pass.advance();
        // By the second step the last tile's stores have left, so that this does not wait.
        if (step != imin(1, steps - 1)) return;
        epilogue.prefetch();
        if constexpr (Config::has_pass) pass.prefetch(pixel_of);
      });
      if constexpr (kPatches) patches.end_tile();
      UNROLL for (int i = 0; sizeof(Element) == 1 && i < kBlocks; ++i) {
        dequantise(arguments, mainloop.sums[i], first_pixel + 64 * i, channel);
      }
      epilogue.finish(mainloop.sums, store);
    });
    if constexpr (Config::defers_pass) pass.finish();
    wait_warp_stores<0>();  // Shared memory must outlive the TMA stores that read it.
  }

  static DEVICE void dequantise(const Arguments& arguments, Fragment<kChannels>& sums,
                                int first_pixel, int channel) {
    float of_rows[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int pixel = imin(first_pixel + sums.row(half), arguments.pixels - 1);
      const int image = arguments.windows.corner(kPatches ? pixel / kPixels : pixel).image;
      of_rows[half] = arguments.image_scales.load(image);
    }
    UNROLL for (int i = 0; i < sums.kSize; i += 4) {
      const int own = channel + sums.first_column() + sums.column_step(i);
      const auto pair =
          PackedVector<float, 2>::load(arguments.channel_scales, own, own < arguments.outputs);
      UNROLL for (int j = 0; j < 4; ++j) sums[i + j] *= of_rows[j / 2] * pair[j % 2];
    }
  }

  // A pixel's place in the result, or -1 if it has none.
  static DEVICE int output_pixel(const Arguments& arguments, u32 pixel) {
    if constexpr (kPatches) {
      return BoxCorner(arguments.windows, pixel / kPixels).pixel(arguments.patch, pixel % kPixels);
    } else if constexpr (Config::scattered) {
      return arguments.output_pixels.of(pixel, arguments.windows, &Axis::positions);
    } else {
      return pixel;
    }
  }

  // Stores a staged panel of the 16 pixels from `pixel` on.
  static DEVICE void store_panel(const Arguments& arguments, Stored which, u32 from, int channel,
                                 u32 pixel) {
    if constexpr (kPatches) {
      const BoxCorner box(arguments.windows, pixel / kPixels);
      tma_store(arguments.output_tiles[which], from, channel, box.x,
                box.y + pixel % kPixels / kBoxWidth, box.plane);
    } else {
      tma_store(arguments.output_tiles[which], from, channel, pixel, 0, 0);
    }
  }

  // These two store up to `width` columns of each row whose `row_start` is not negative.

  template <class RowStart>
  static DEVICE void store_float32(Global<float> output, i64 skipped,
                                   const Fragment<kChannels>& sums, RowStart row_start, int width) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const i64 start = row_start(sums.row(half));
      if (start >= 0) sums.store_row(half, output, skipped + start, width);
    }
  }

  // A phase's pixels lie apart, which rules out a TMA store. The detour through shared memory
  // still gives each lane 16 contiguous bytes and each row a whole line.
  template <class RowStart>
  static DEVICE void scatter(Global<Result> output, Tile<16, kPanel>& panel,
                             const Fragment<kChannels>& sums, RowStart row_start, int width) {
    const int first_row = lane_index() / 8, part = lane_index() % 8 * 8;
    i64 rows[4];
    UNROLL for (int i = 0; i < 4; ++i) rows[i] = row_start(first_row + 4 * i);
    UNROLL for (int column = 0; column < kChannels; column += kPanel) {
      sync_warp();  // Every lane has read the previous panel.
      panel.write(sums.template packed<Result, kPanel>(column), 0, 0);
      sync_warp();  // Lanes read what others wrote.
      UNROLL for (int i = 0; i < 4; ++i) {
        const auto eight = load_shared<Vector<u32, 4>>(panel.chunk(first_row + 4 * i, part));
        if (rows[i] >= 0 && column + part < width) output.store(rows[i] + column + part, eight);
      }
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) {
      if constexpr (kMode == kZeros) prefetch_tensor_map(arguments.input);
      prefetch_tensor_map(arguments.filter);
      if constexpr (kPatches) {
        shared.patch_barriers.initialise(Config::has_prologue, Block::kConsumerWarps);
      }
      shared.pipeline.initialise(1, Block::kConsumerWarps);
    }
    sync_block();  // Nobody may use the pipeline before its barriers are initialised.
    Block::run(
        [&] {
          if (kGatherMode != kZeros || elect()) produce(arguments, shared, 0);
        },
        [&](int warp) {
          if constexpr (kPatches) produce_patches(arguments, shared, warp * kWarp + lane_index());
          if constexpr (kGatherMode != kZeros) produce(arguments, shared, 1 + warp);
        },
        [&](int warp) { consume(arguments, shared, warp); });
  }
};
