// Small pages take a TMA load each, more than one thread can issue in the time of a step. So the
// producer passes each tile on to the other three warps of its warpgroup, and all four take a
// share.
#pragma once

#include "attention/positions.cuh"
#include "common/pipeline.cuh"

struct alignas(16) TileOrder {
  static constexpr int kKeys = 0, kValues = 1, kStop = 2;
  PositionRange range;
  int kind, stage;
  u32 barrier;  // The producer has told it of the whole tile's bytes.
};

struct TileOrders {
  static constexpr int kStages = 4, kLoaders = 4;
  Shared<TileOrder> orders[kStages];
  Pipeline<kStages> pipeline;

  DEVICE void post(PipelineState<kStages>& state, const TileOrder& order) {
    pipeline.producer_acquire(state);
    orders[state.stage()].store(order);
    pipeline.producer_expect(state, 0);
    state.advance();
  }
};

template <bool ONCE, class Pages, class Storage>
DEVICE void load_share(const Pages& pages, Storage& shared, const TileOrder& order, int loader) {
  const CopyByTma<true, ONCE> copy{order.barrier};
  if (order.kind == TileOrder::kKeys) {
    pages.template load<TileOrders::kLoaders>(shared.keys[order.stage], pages.key, order.range,
                                              copy, loader);
  } else {
    pages.template load<TileOrders::kLoaders>(shared.values[order.stage], pages.value, order.range,
                                              copy, loader);
  }
}

// One warp.
template <bool ONCE, class Pages, class Storage>
DEVICE void follow_orders(const Pages& pages, Storage& shared, int loader) {
  auto& posted = shared.tile_orders;
  for (PipelineState<TileOrders::kStages> state;; state.advance()) {
    posted.pipeline.consumer_wait(state);
    const TileOrder order = posted.orders[state.stage()].load();
    if (order.kind == TileOrder::kStop) break;
    posted.pipeline.consumer_release(state);
    if (elect()) load_share<ONCE>(pages, shared, order, loader);
  }
}
