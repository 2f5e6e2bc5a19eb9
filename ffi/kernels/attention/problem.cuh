// The sizes and small operands of an attention call, and the order in which blocks take its tiles.
#pragma once

#include "attention/mask.cuh"

// A value per (batch, head), or one constant if the call has no such operand.
template <class T>
struct PerHead {
  Global<T> array;
  int batch_stride, head_stride;
  T constant;

  DEVICE T at(int batch, int head) const {
    return array ? array.load(i64(batch) * batch_stride + i64(head) * head_stride) : constant;
  }
};

struct Problem {
  PerHead<Band> band;
  PerHead<float> scale;
  int queries;
  int heads;
  int group;  // Query heads per key head.
};

struct TileIndex {
  int batch, head;
  int rank;  // Among the tiles of its head.
};

// Heads go in sections whose operands fit the L2 cache together. In a section, every head's tile of
// rank 0 comes first. Kernels give the lowest ranks to their longest tiles.
struct Schedule {
  Global<int> taken;  // Counts tiles handed out. Absent when all tiles cost the same.
  int tiles;          // In all.
  Divisor heads;      // Per batch entry.
  Divisor section_tiles;
  Divisor section_heads;
  Divisor last_section_heads;

  DEVICE int first() const { return block_index(); }
  DEVICE int after(int tile) const {
    return block_count() + (taken ? taken.fetch_add(0, 1) : tile);
  }

  DEVICE TileIndex locate(int tile) const {
    int section = tile;
    int rank = section_tiles.take_remainder(section);
    const bool last = tiles - (tile - rank) <= section_tiles.value;
    int batch = section * section_heads.value +
                (last ? last_section_heads : section_heads).take_remainder(rank);
    const int head = heads.take_remainder(batch);
    return {batch, head, rank};
  }
};

// The loader alone walks the schedule and the mask. It tells the computing warps what arrives.

// The rows that a block stays with: queries in the forward, keys in the backward.
struct alignas(16) Work {
  static constexpr int kNone = -1;
  int batch, head;
  int row;  // kNone when nothing is left.
  float scale;
};

// A tile of columns to visit.
struct alignas(8) Step {
  static constexpr int kCrossesMask = 1, kLast = 2;
  int column;
  int flags;
};
