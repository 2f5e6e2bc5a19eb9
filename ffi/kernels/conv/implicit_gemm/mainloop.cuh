// The matrix product inside every implicit GEMM: one tile, summed over stages as they arrive.
#pragma once

#include "common/gemm.cuh"
#include "common/pipeline.cuh"

// A warpgroup's BLOCKS x 64 rows of the tile.
template <class Element, int BLOCKS, int COLUMNS, int STAGES>
struct Mainloop {
  PipelineState<STAGES> state;
  Fragment<COLUMNS> sums[BLOCKS];

  // left(stage, block) and right(stage, step) give a step's operands, which are DEPTH deep.
  // meanwhile(step) runs while that step's GEMM is in flight.
  template <int DEPTH, class Left, class Right, class Meanwhile>
  DEVICE void run(Pipeline<STAGES>& pipeline, int steps, Left left, Right right,
                  Meanwhile meanwhile) {
    NO_UNROLL for (int step = 0; step < steps; ++step) {
      pipeline.consumer_wait(state);
      wgmma_fence();
      UNROLL for (int i = 0; i < BLOCKS; ++i) {
        gemm<Element, DEPTH>(sums[i], left(state.stage(), i), right(state.stage(), step), step > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();  // One GEMM stays in flight, so the stage to release is the one before.
      if (step > 0) pipeline.consumer_release(state.previous());
      state.advance();
      meanwhile(step);
    }
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < BLOCKS; ++i) sums[i].pin();
    pipeline.consumer_release(state.previous());
  }
};
