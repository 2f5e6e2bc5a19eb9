// Convolution with few channels on Hopper, and its input gradient if it has no stride.
//
// A persistent block keeps the whole filter in shared memory. Each of its warpgroups works alone on
// one box after another: it loads the halo, multiplies (positions) x (taps, channels) by the
// filter, and stores the results. While one waits for memory, another has the tensor cores.
#pragma once

#include "common/descriptor.cuh"
#include "common/gemm.cuh"
#include "conv/channel_pass/staged.cuh"
#include "conv/fragment_epilogue.cuh"
#include "conv/wgmma_halo/loaders.cuh"

template <class Config>
struct WgmmaHaloConvolution {
  using Element = typename Config::Element;
  using Loader = HaloLoader<Config, kWarpgroup>;
  static constexpr int kWarpgroups = Config::warpgroups, kThreads = kWarpgroups * kWarpgroup;
  static constexpr int kTiles = Config::tiles, kColumns = Config::columns, kSteps = Config::steps;
  static constexpr int kRowBytes = imax(Config::pixel_bytes, 16);
  static constexpr bool kBackward = Config::backward;
  // A step is one wgmma deep, which is two core matrices of the filter.
  static constexpr int kHalfBytes = kColumns / 8 * kCoreMatrixBytes;

  struct Arguments {
    TensorMap output_tiles[1 + Epilogue<Config>::kSaves];  // By `Stored`.
    typename Loader::Arguments input;
    Global<Element> filter;
    Epilogue<Config> epilogue;
    Boxes<kTiles> boxes;
    FilterShape shape;
    // A window counts its elements by tap and then by channel. Both may be padded.
    Extents window_taps;
    FastDivmod window_channels;
    u32 windows[kSteps];  // What each step adds to the descriptor of a tile.
    Global<Element> output;
    ChannelPass<Config> pass;
    Runs runs;  // With a channel pass. A tile of these is a box, and a worker is a warpgroup.
  };

  struct Storage {
    static constexpr bool kHasMoreAfter = true;  // A halo for each warpgroup.
    EpilogueStaging<Config::staging_panels> staging[4 * kWarpgroups];
    u8 filter[kSteps][2][kHalfBytes];
    Pipeline<1> pipelines[kWarpgroups];
  };

  using Sums = Fragment<kColumns>[kTiles];
  using Pass = StagedPass<Config, kTiles, kColumns>;

  // The filter's tap for one of a window's, or -1. A line's last row may start with taps that the
  // row before has had: see GatheringLoader.
  static DEVICE int tap_at(const FilterShape& shape, Point tap) {
    constexpr int kRowPixels = kRowBytes / Config::pixel_bytes;
    const int last_row = shape.taps.at[0] / kRowPixels * kRowPixels;
    if (Config::shift > 0 && tap.at[0] >= last_row) {
      tap.at[0] -= Config::shift;
      if (tap.at[0] < last_row) return -1;
    }
    return shape.tap_number(tap);
  }

  // A core matrix has 8 channels by 8 results. Its rows are the filter's, which run along the
  // results in the forward and along the channels in the input gradient.
  static DEVICE void load_filter(const Arguments& arguments, u32 start) {
    const FilterShape& shape = arguments.shape;
    NO_UNROLL for (int chunk = thread_index(); chunk < 2 * kSteps * kColumns; chunk += kThreads) {
      const int row = chunk % 8, column = chunk % kColumns - row;
      int depth = chunk / kColumns * 8 + (kBackward ? 0 : row);
      const int channel = arguments.window_channels.divmod(depth);
      const int tap = tap_at(shape, arguments.window_taps.point(depth));
      const int input = kBackward ? column + row : channel, output = kBackward ? channel : column;
      copy_chunk(start + 16 * chunk, arguments.filter,
                 shape.index(kBackward ? shape.tap_count() - 1 - tap : tap, input, output),
                 tap >= 0 && input < shape.inputs && output < shape.outputs);
    }
    commit_copies();
  }

  // Issues Y = X W for each tile of a box.
  static DEVICE void multiply(const Arguments& arguments, u32 halo, u32 filter, Sums& sums) {
    // Made anew, or the compiler would keep every descriptor in registers.
    const u64 windows = describe<kRowBytes>(uniform(halo), 0, arguments.boxes.run_step);
    const u64 weights = describe(uniform(filter), kHalfBytes, kCoreMatrixBytes);
    wgmma_fence();
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int i = 0; i < kTiles; ++i) {
        const u64 tile = moved(windows, arguments.boxes.tiles[i].offset);
        wgmma<Element, kColumns, false, !kBackward>(
            sums[i].values, moved(tile, arguments.windows[step]),
            moved(weights, step * kHalfBytes / 8), step > 0);
      }
    }
    wgmma_commit();
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    const auto& boxes = arguments.boxes;
    const int warp = warp_index(), warpgroup = warp / 4, first_row = warp % 4 * 16;
    const int outputs = kBackward ? arguments.shape.inputs : arguments.shape.outputs;
    const u32 halo = shared_start() + sizeof(Storage) + warpgroup * arguments.input.halo.bytes;
    const u32 filter = shared_address(shared.filter);
    auto& staging = shared.staging[warp];
    auto& pipeline = shared.pipelines[warpgroup];

    if (thread_index() % kWarpgroup == 0) pipeline.initialise(Loader::kProducers, 4);
    sync_block();  // Nobody may use a pipeline before its barriers are initialised.
    Loader loader(arguments.input);
    PipelineState<1> state;
    int number = warpgroup * block_count() + block_index(), next_panel = 0;
    const Runs& runs = arguments.runs;
    Runs::Place place = {};
    auto move_to = [&](Runs::Place other) {
      place = other;
      const int image = runs.per_image.quotient(place.run);
      number = runs.exists(place) ? image * runs.image_tiles + place.tile : boxes.count;
    };
    if constexpr (Config::has_pass) move_to(runs.start(number));
    Pass pass(arguments.pass, arguments.output, staging, 0);
    Box next = boxes.box(imin(number, boxes.count - 1));
    load_filter(arguments, filter);
    loader.fetch(next, 0);
    if (number < boxes.count) loader.deposit(next, 0, halo, pipeline, state);
    wait_copies<0>();
    fence_async();
    sync_block();  // The whole filter has arrived.

    NO_UNROLL while (number < boxes.count) {
      const Box box = next;
      auto pixel_of = [&](int tile, int row) { return boxes.pixel(box, tile, first_row + row); };
      auto row_start = [&](int tile, int row) { return i64(pixel_of(tile, row)) * outputs; };
      FragmentEpilogue<Config, kTiles, kColumns, decltype(row_start)> epilogue(
          arguments.epilogue, staging, 0, outputs, row_start);
      const Runs::Place current = place;
      if constexpr (Config::has_pass) {
        move_to(runs.next(place));
        pass.prefetch(pixel_of);
      } else {
        number += kWarpgroups * block_count();
      }
      next = boxes.box(imin(number, boxes.count - 1));
      loader.fetch(next, 0);
      epilogue.prefetch();

      Sums sums;
      pipeline.consumer_wait(state);
      multiply(arguments, halo, filter, sums);
      wgmma_wait<0>();
      UNROLL for (int i = 0; i < kTiles; ++i) sums[i].pin();
      pipeline.consumer_release(state);
      state.advance();
      if (number < boxes.count) loader.deposit(next, 0, halo, pipeline, state);

      epilogue.finish(sums, [&](Stored which) {
        if constexpr (Config::has_pass) {
          pass.begin(sums, pixel_of, runs, current, warp % 4, 4);
          pass.finish();
        } else {
          UNROLL for (int i = 0; i < kTiles; ++i) {
            const Point corner = boxes.coordinates(box, i, first_row);
            staging.template send<Element>(sums[i], next_panel, [&](u32 from, int column) {
              const auto [x, y, z] = corner.at;
              if (z >= 0) tma_store(arguments.output_tiles[which], from, column, x, y, z);
            });
          }
        }
      });
    }
    wait_warp_stores<0>();  // Shared memory must outlive the TMA stores that read it.
  }
};
