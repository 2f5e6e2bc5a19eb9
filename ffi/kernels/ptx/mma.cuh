// The synchronous tensor-core and copy instructions of compute capability 8.0 and later.
#pragma once

#include "ptx/memory.cuh"

// A warp's d (16 x 8) += a (16 x K) b (K x 8), where K values take 32 bytes. For float this is
// TF32, which ignores the low 13 bits of each operand.
template <class Element>
DEVICE void mma(float* d, const u32* a, const u32* b) {
#define MMA(SHAPE, TYPE)                                                     \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<Element, float>) {
    MMA("m16n8k8", "tf32");
  } else if constexpr (is_same<Element, BFloat16>) {
    MMA("m16n8k16", "bf16");
  } else {
    MMA("m16n8k16", "f16");
  }
#undef MMA
}

// Loads four matrices of eight 16-byte rows. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32* words, u32 address) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

// Starts copying 16 or 4 bytes to shared memory. If they are not `present`, nothing is read and
// zeros arrive. Copies complete in groups, which belong to the thread that issued them.
// The L1 cache keeps them if they are REUSED, and always keeps 4. With WHOLE_LINE, the L2 cache
// also fetches the rest of their line of 128 bytes.
template <int BYTES, bool REUSED = false, bool WHOLE_LINE = false, class T>
DEVICE void copy_chunk(u32 destination, Cursor<T> source, bool present) {
  if constexpr (WHOLE_LINE) {
    static_assert(REUSED);
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(destination),
                 "l"(source.address()), "n"(BYTES), "r"(present ? BYTES : 0)
                 : "memory");
  } else if constexpr (BYTES == 16 && !REUSED) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source.address()), "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination),
                 "l"(source.address()), "n"(BYTES), "r"(present ? BYTES : 0)
                 : "memory");
  }
}

template <class T>
DEVICE void copy_chunk(u32 destination, Global<T> source, i64 index, bool present = true) {
  copy_chunk<16>(destination, Cursor(source, index), present);
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
