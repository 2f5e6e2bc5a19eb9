// The order in which persistent blocks take tiles, and what their loaders tell the other warps.
#pragma once

#include "attention/problem.cuh"
#include "common/tile.cuh"

struct TileIndex {
  int batch, head;
  int rank;  // Among the tiles of its head.
};

// Heads go in sections whose operands fit the L2 cache together. In a section, every head's tile of
// rank 0 comes first. Kernels give the lowest ranks to their longest tiles.
struct Schedule {
  Global<int> taken;  // Counts tiles handed out. Absent when all tiles cost the same.
  int tiles;          // In all.
  int batch_inner;    // Whether a head's whole batch comes before the next head, to share its bias.
  FastDivmod inner;   // The number of heads, or then the size of the batch.
  FastDivmod section_tiles;
  FastDivmod section_heads;
  FastDivmod last_section_heads;

  // Tiles that wait for earlier ones must ALL_BE_TAKEN from the counter: a tile reserved for a
  // block that is not yet resident would never finish.
  template <bool ALL_BE_TAKEN = false>
  DEVICE int first() const {
    return ALL_BE_TAKEN ? taken.fetch_add(0, 1) : block_index();
  }

  template <bool ALL_BE_TAKEN = false>
  DEVICE int after(int tile) const {
    return (ALL_BE_TAKEN ? 0 : block_count()) + (taken ? taken.fetch_add(0, 1) : tile);
  }

  DEVICE TileIndex locate(int tile) const {
    int section = tile;
    int rank = section_tiles.divmod(section);
    const bool last = tiles - (tile - rank) <= section_tiles.value;
    int outer =
        section * section_heads.value + (last ? last_section_heads : section_heads).divmod(rank);
    const int within = inner.divmod(outer);
    return batch_inner ? TileIndex{within, outer, rank} : TileIndex{outer, within, rank};
  }
};

// The rows that a block stays with.
struct alignas(16) Work {
  static constexpr int kNone = -1;
  int batch, head;
  int row;  // kNone when nothing is left.
  float scale;
};

// An array of (batch, head, position) vectors. The steps count those, and serve a ragged map.
struct PositionsMap {
  TensorMap map;
  int batch_step, head_step, position_step;
};

// Loads the positions from `position` on. If RAGGED, those from `length` on become zeros, whatever
// memory holds.
//
// TMA zeroes only what lies past the end of an axis. So a ragged map has an axis of kFar positions,
// over whose end the box is slid, then one that counts vectors. On its last axis, kFar steps wrap
// round 2^64 and undo the first kFar. Starting the map before the array instead would not do: to
// fill in zeros, TMA needs the memory at a map's start to exist.
template <bool RAGGED, bool ONCE = false, int ROWS, int COLUMNS>
DEVICE void load_positions(Tile<ROWS, COLUMNS>& tile, const PositionsMap& from, u32 barrier,
                           int batch, int head, int position, int length) {
  if constexpr (RAGGED) {
    constexpr int kFar = 1 << 30;
    const int present = imax(imin(length - position, ROWS), 0);
    const int end =
        batch * from.batch_step + head * from.head_step + (position + present) * from.position_step;
    tile.template load<ONCE>(from.map, barrier, 0, kFar - present, end, kFar);
  } else {
    tile.template load<ONCE>(from.map, barrier, 0, head, position, batch);
  }
}
