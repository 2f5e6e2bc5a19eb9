// The matrix product inside every implicit GEMM: one tile, summed over stages as they arrive.
#pragma once

#include "common/gemm.cuh"
#include "common/pipeline.cuh"

// A warpgroup's BLOCKS x 64 rows of the tile. With RAGGED, the last steps are not as deep.
template <class Element, int BLOCKS, int COLUMNS, int STAGES, bool RAGGED = false>
struct Mainloop {
  // Tensor cores truncate a sum of FP8 products to 14 bits, which takes a tenth off 4,608 terms of
  // one sign. So such a sum is set aside after this many steps, and a new one starts.
  static constexpr int kFp8Steps = 4;

  PipelineState<STAGES> state;
  Fragment<COLUMNS> sums[BLOCKS];
  int full_steps, last_depth;  // Only if RAGGED.

  // left(stage, block) and right(stage, step) give a step's operands, which are DEPTH deep.
  // before() runs once a step's operands have arrived, and meanwhile(step) while its GEMM is in
  // flight.
  template <int DEPTH, class Left, class Right, class Before, class Meanwhile>
  DEVICE void run(Pipeline<STAGES>& pipeline, int steps, Left left, Right right, Before before,
                  Meanwhile meanwhile) {
    if constexpr (sizeof(Element) > 1) {
      sum_steps<DEPTH>(pipeline, 0, steps, left, right, before, meanwhile);
    } else {
      // The registers have room for a second copy only in bfloat16, which errs far less than FP8.
      PackedFragment<COLUMNS> earlier[BLOCKS] = {};
      // The warpgroups set their sums aside at different steps, so that one always multiplies.
      int end = warp_index() / 4 % 2 ? kFp8Steps : kFp8Steps / 2;
      NO_UNROLL for (int first = 0;; first = end, end += kFp8Steps) {
        sum_steps<DEPTH>(pipeline, first, imin(end, steps), left, right, before, meanwhile);
        UNROLL for (int i = 0; i < BLOCKS; ++i) sums[i].template add<BFloat16>(earlier[i]);
        if (end >= steps) break;
        UNROLL for (int i = 0; i < BLOCKS; ++i) earlier[i] = sums[i].template packed<BFloat16>();
      }
    }
  }

 private:
  // Issues one step's GEMM, which is at least `depth` deep. Each depth has a group of its own,
  // because ptxas allows no branch inside one.
  template <int DEPTH, class Left, class Right>
  DEVICE void multiply(int depth, Left left, Right right, bool add) {
    if constexpr (RAGGED && DEPTH > 16) {
      if (depth <= DEPTH - 16) return multiply<DEPTH - 16>(depth, left, right, add);
    }
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCKS; ++i)
        gemm<Element, DEPTH>(sums[i], left(state.stage(), i), right, add);
    wgmma_commit();
  }

  template <int DEPTH, class Left, class Right, class Before, class Meanwhile>
  DEVICE void sum_steps(Pipeline<STAGES>& pipeline, int first, int end, Left left, Right right,
                        Before before, Meanwhile meanwhile) {
    NO_UNROLL for (int step = first; step < end; ++step) {
      pipeline.consumer_wait(state);
      before();
      multiply<DEPTH>(RAGGED && step >= full_steps ? last_depth : DEPTH, left,
                      right(state.stage(), step), step > first);
      wgmma_wait<1>();  // One GEMM stays in flight, so the stage to release is the one before.
      if (step > first) pipeline.consumer_release(state.previous());
      state.advance();
      meanwhile(step);
    }
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < BLOCKS; ++i) sums[i].pin();
    pipeline.consumer_release(state.previous());
  }
};
