// Hands buffers in shared memory from writers to readers and back, in a fixed rotation.
#pragma once

#include "common/warp.cuh"

// A position in a ring. Each thread counts for itself.
template <int STAGES>
struct Slot {
  u32 count = 0;  // Modulo two laps.

  DEVICE int stage() const {
    if constexpr ((STAGES & (STAGES - 1)) == 0) return count % STAGES;
    return count >= STAGES ? count - STAGES : count;
  }

  DEVICE u32 parity() const { return count >= STAGES; }
  DEVICE Slot next() const { return {count + 1 == 2 * STAGES ? 0 : count + 1}; }
  DEVICE Slot previous() const { return {count == 0 ? 2 * STAGES - 1 : count - 1}; }
  DEVICE void advance() { *this = next(); }
};

template <int STAGES>
struct Ring {
  using Position = Slot<STAGES>;
  u64 filled[STAGES];
  u64 drained[STAGES];

  // One thread calls this. A writer is a warp or the thread that issues copies; a reader is a warp.
  DEVICE void initialise(int writers, int readers) {
    UNROLL for (int i = 0; i < STAGES; ++i) {
      mbarrier_init(shared_address(filled + i), writers);
      mbarrier_init(shared_address(drained + i), readers);
    }
    fence_async();
  }

  // Writers acquire a stage, then either announce copies into it or publish their own stores.

  DEVICE void acquire(Position slot) {
    mbarrier_wait(shared_address(drained + slot.stage()), slot.parity() ^ 1);
  }

  // Returns the barrier on which the copies must complete.
  DEVICE u32 expect(Position slot, int bytes) {
    mbarrier_arrive_expecting(barrier(slot), bytes);
    return barrier(slot);
  }

  DEVICE u32 barrier(Position slot) { return shared_address(filled + slot.stage()); }

  DEVICE void publish(Position slot) {
    fence_async();
    arrive_as_warp(barrier(slot));
  }

  // Readers wait for a stage and release it.

  DEVICE void wait(Position slot) { mbarrier_wait(barrier(slot), slot.parity()); }
  DEVICE void release(Position slot) { arrive_as_warp(shared_address(drained + slot.stage())); }

  // For a stage that ordinary loads have read, and not only wgmma. The barrier alone would let TMA
  // refill it while some of those loads are still pending.
  DEVICE void release_after_loads(Position slot) {
    fence_async();
    release(slot);
  }

  // ptxas moves a wait for products to the top of its basic block, ahead of the arithmetic that
  // should hide it. Waiting again for a stage in hand returns at once, but ends the block.
  DEVICE void hold_back_products(Position held) { wait(held); }

 private:
  static DEVICE void arrive_as_warp(u32 barrier) {
    sync_warp();
    if (elect()) mbarrier_arrive(barrier);
  }
};
