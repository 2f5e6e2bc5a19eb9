// Makes the query gradient repeat bit for bit: a head's key tiles add to it in the order of their
// ranks. Each warp has its own part of the sums, so it follows the same warp of the tile before.
#pragma once

#include "attention/flash/schedule.cuh"

struct AddProgress {
  Global<int> steps;  // (batch, key head, key tile, warp), zeros at first.
  FastDivmod query_tiles, group;
  int key_heads, key_tiles;
};

// Steps have increasing numbers along a mainloop, the same ones in every key tile. A warp announces
// n once it, and every earlier tile, is done with all steps up to n. Skipped steps need no care.
struct AddOrder {
  static constexpr int kWarps = 8, kFinished = 0x7fffffff;

  int tile;  // Its number among all key tiles, complemented if it is the first of its head.

  DEVICE void start(const AddProgress& progress, const Work& work, int keys_per_tile) {
    tile = (work.batch * progress.key_heads + work.head) * progress.key_tiles +
           work.row / keys_per_tile;
    if (work.row == 0) tile = ~tile;
  }

  DEVICE void before_adding(const AddProgress& progress, int warp, int scratch_tile) const {
    const int query_tile = progress.query_tiles.divmod(scratch_tile);
    const int member = progress.group.divmod(scratch_tile);
    const int step = (progress.query_tiles.value - query_tile) * progress.group.value - member;
    pass(progress, warp, step, step - 1);
  }

  DEVICE void finish(const AddProgress& progress, int warp) const {
    pass(progress, warp, kFinished, kFinished);
  }

 private:
  DEVICE void pass(const AddProgress& progress, int warp, int awaited, int announced) const {
    const i64 own = i64(imax(tile, ~tile)) * kWarps + warp;
    sync_warp();
    if (elect()) {
      wait_stores_written();
      if (tile >= 0) progress.steps.wait_for_at_least(own - kWarps, awaited);
      progress.steps.announce(own, announced);
    }
    sync_warp();
  }
};
