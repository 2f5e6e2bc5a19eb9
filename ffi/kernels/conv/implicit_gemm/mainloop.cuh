// The matrix product inside every implicit GEMM: one tile, summed over stages as they arrive.
#pragma once

#include "common/multiply.cuh"
#include "common/ring.cuh"

// A warpgroup's BLOCKS x 64 rows of the tile.
template <class Element, int BLOCKS, int COLUMNS, int STAGES>
struct TileProduct {
  Slot<STAGES> slot;
  Fragment<COLUMNS> sums[BLOCKS];

  // left(stage, block) and right(stage, step) give a step's operands, which are DEPTH deep.
  template <int DEPTH, class Left, class Right>
  DEVICE void compute(Ring<STAGES>& ring, int steps, Left left, Right right) {
    NO_UNROLL for (int step = 0; step < steps; ++step) {
      ring.wait(slot);
      begin_products();
      UNROLL for (int i = 0; i < BLOCKS; ++i) {
        multiply<Element, DEPTH>(sums[i], left(slot.stage(), i), right(slot.stage(), step),
                                 step > 0);
      }
      commit_products();
      finish_products<1>();
      if (step > 0) ring.release(slot.previous());
      slot.advance();
    }
    finish_products<0>();
    UNROLL for (int i = 0; i < BLOCKS; ++i) sums[i].pin();
    ring.release(slot.previous());
  }
};
