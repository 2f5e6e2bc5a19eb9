// The tensor memory accelerator: asynchronous copies between global and shared memory.
// Coordinates run from the innermost axis outwards.
#pragma once

#include "ptx/memory.cuh"

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads complete on an mbarrier.

// What is read only ONCE leaves the L2 cache first. Other loads name no policy: even the normal one
// slows those that many blocks share.
template <bool ONCE = false>
DEVICE void tma_load(u32 destination, const TensorMap& map, u32 barrier, int x, int y, int z,
                     int w) {
  if constexpr (ONCE) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination),
        "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
        "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
        : "memory");
  }
}

// `window` is the corner of the first pixel's filter window and `tap` an offset within it. The copy
// moves on from window to window, over rows and images.
template <int RANK>
DEVICE void tma_load_im2col(u32 destination, const TensorMap& map, u32 barrier, int channel,
                            const int (&window)[RANK], int image, const int (&tap)[RANK]) {
  if constexpr (RANK == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5}], [%2], {%6};" ::"r"(destination),
        "l"(&map), "r"(barrier), "r"(channel), "r"(window[0]), "r"(image), "h"(u16(tap[0]))
        : "memory");
  } else if constexpr (RANK == 2) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(destination),
        "l"(&map), "r"(barrier), "r"(channel), "r"(window[0]), "r"(window[1]), "r"(image),
        "h"(u16(tap[0])), "h"(u16(tap[1]))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(destination),
        "l"(&map), "r"(barrier), "r"(channel), "r"(window[0]), "r"(window[1]), "r"(window[2]),
        "r"(image), "h"(u16(tap[0])), "h"(u16(tap[1])), "h"(u16(tap[2]))
        : "memory");
  }
}

template <class T>
DEVICE void bulk_load(u32 destination, Global<T> source, i64 index, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source.data + index), "r"(bytes), "r"(barrier)
      : "memory");
}

// Stores complete in groups, which belong to the thread that issued them.

DEVICE void tma_store(const TensorMap& map, u32 source, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(
          &map),
      "r"(source), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

DEVICE void bulk_add(Global<float> destination, i64 index, u32 source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination.data + index),
               "r"(source), "r"(bytes)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but the newest PENDING groups have read their shared memory.
template <int PENDING>
DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Returns once all groups have also written their global memory.
DEVICE void wait_stores_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
