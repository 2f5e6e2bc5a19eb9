// A pipeline hands stages of shared memory from producers to consumers and back, in rotation.
//
// Each stage has two mbarriers. `full` keeps consumers from reading a stage before its data has
// arrived. `empty` keeps producers from overwriting it before every consumer is done with it.
//
//   producer: acquire (waits for empty) -> expect or commit (arrives at full)
//   consumer: wait (waits for full)     -> release (arrives at empty)
#pragma once

#include "common/warp.cuh"

// A stage and the phase of its barriers. Each thread counts for itself.
template <int STAGES>
struct PipelineState {
  u32 count = 0;  // Modulo two laps.

  DEVICE int stage() const {
    if constexpr ((STAGES & (STAGES - 1)) == 0) return count % STAGES;
    return count >= STAGES ? count - STAGES : count;
  }

  DEVICE u32 parity() const { return count >= STAGES; }
  DEVICE PipelineState next() const { return {count + 1 == 2 * STAGES ? 0 : count + 1}; }
  DEVICE PipelineState previous() const { return {count == 0 ? 2 * STAGES - 1 : count - 1}; }
  DEVICE void advance() { *this = next(); }
};

template <int STAGES>
struct Pipeline {
  using State = PipelineState<STAGES>;
  u64 full[STAGES];
  u64 empty[STAGES];

  // One thread calls this. A producer is a warp or the thread that issues copies, and a consumer a
  // warp.
  DEVICE void initialise(int producers, int consumers) {
    UNROLL for (int i = 0; i < STAGES; ++i) {
      mbarrier_init(shared_address(full + i), producers);
      mbarrier_init(shared_address(empty + i), consumers);
    }
    fence_async();
  }

  // Producers acquire a stage, then either announce copies into it or commit their own stores.

  DEVICE void producer_acquire(State state) {
    mbarrier_wait(shared_address(empty + state.stage()), state.parity() ^ 1);
  }

  // Returns the barrier on which the copies must complete.
  DEVICE u32 producer_expect(State state, int bytes) {
    mbarrier_arrive_expecting(full_barrier(state), bytes);
    return full_barrier(state);
  }

  DEVICE u32 full_barrier(State state) { return shared_address(full + state.stage()); }

  DEVICE void producer_commit(State state) {
    fence_async();
    arrive_as_warp(full_barrier(state));
  }

  // Consumers wait for a stage and release it.

  DEVICE void consumer_wait(State state) { mbarrier_wait(full_barrier(state), state.parity()); }
  DEVICE void consumer_release(State state) {
    arrive_as_warp(shared_address(empty + state.stage()));
  }

  // For a stage that ordinary loads have read, and not only wgmma. The barrier alone would let TMA
  // refill it while some of those loads are still pending.
  DEVICE void consumer_release_after_loads(State state) {
    fence_async();
    consumer_release(state);
  }

  // ptxas moves a wgmma wait to the top of its basic block, ahead of the arithmetic that should
  // overlap the wgmma. Waiting again for a stage in hand returns at once, but ends the block.
  DEVICE void hold_back_wgmma_wait(State held) { consumer_wait(held); }

 private:
  static DEVICE void arrive_as_warp(u32 barrier) {
    sync_warp();
    if (elect()) mbarrier_arrive(barrier);
  }
};
