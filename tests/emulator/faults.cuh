// A kernel that doubles a 16 x 64 matrix through shared memory, with one fault to choose.
#pragma once

#include "common/gemm.cuh"
#include "common/pipeline.cuh"
#include "common/staging.cuh"

enum Fault {
  kNone,
  kLoadPastEnd,
  kStorePastEnd,
  kSharedPastEnd,
  kWrongByteCount,
  kNoWaitForLoad,
  kNoFence,
  kNoWaitForStore,
  kNoStore,
  kDivergentShuffle,
  kProductBeforeWait,
  kNoFenceAfterLoads,
};

template <class Config>
struct Faulty {
  static constexpr int kThreads = kWarp;

  struct Arguments {
    TensorMap input_tile, output_tile;
    Global<u32> input, output;
  };

  struct Storage {
    Tile<16, 64> tile;
    Pipeline<1> pipeline;
  };

  static void run(const Arguments& arguments) {
    constexpr int kFault = Config::fault;
    Storage& shared = shared_storage<Storage>();
    auto fill = [&](PipelineState<1> state) {
      if (elect()) {
        shared.pipeline.producer_acquire(state);
        const int bytes = shared.tile.kBytes + (kFault == kWrongByteCount);
        shared.tile.load(arguments.input_tile, shared.pipeline.producer_expect(state, bytes), 0, 0,
                         0, 0);
      }
      sync_warp();
    };
    if (elect()) shared.pipeline.initialise(1, 1);

    // The first lap only looks at the tile.
    const PipelineState<1> first, second = first.next();
    fill(first);
    shared.pipeline.consumer_wait(first);
    load_shared<u32>(shared.tile.panel(0));
    if (kFault == kNoFenceAfterLoads) shared.pipeline.consumer_release(first);
    if (kFault != kNoFenceAfterLoads) shared.pipeline.consumer_release_after_loads(first);

    fill(second);
    Fragment<16> square;
    if (kFault == kProductBeforeWait) {
      gemm<Float16, 16>(square, shared.tile.rows(), shared.tile.rows(), false);
      wgmma_commit();
    }
    if (kFault != kNoWaitForLoad) shared.pipeline.consumer_wait(second);
    wgmma_wait<0>(square);

    for (int i = lane_index(); i < 16 * 32; i += kWarp) {
      const u32 address = shared.tile.panel(0) + 4 * i;
      const auto pair = unpack<Float16>(load_shared<u32>(address));
      store_shared(address, pack<Float16>(2 * pair.at[0], 2 * pair.at[1]));
    }
    if (kFault == kLoadPastEnd) arguments.input.load(16 * 32);
    if (kFault == kStorePastEnd) arguments.output.store(16 * 32, 0u);
    if (kFault == kSharedPastEnd) load_shared<u32>(shared.tile.panel(0) + sizeof shared);
    if (kFault == kDivergentShuffle && lane_index() == 0) shuffle(0, 0);

    if (kFault != kNoFence) fence_async();
    if (elect() && kFault != kNoStore) {
      tma_store(arguments.output_tile, shared.tile.panel(0), 0, 0, 0, 0);
      commit_stores();
      if (kFault != kNoWaitForStore) wait_stores_read<0>();
    }
    shared.pipeline.consumer_wait(second);
  }
};
