// What the sparse forward and backward for Hopper share. Their values are the first features of
// their keys, which are called latents, so one gathered tile serves every product.
//
// A block has two warpgroups, and takes up to 64 heads of one token. The sums of so wide a head
// would not fit one warpgroup's registers, so each holds half of the features.
#pragma once

#include "attention/listed_keys.cuh"
#include "attention/schedule/tile_iterator.cuh"
#include "common/gemm.cuh"

constexpr int kSparseTile = 64;  // Its heads, and its keys.

// A tile for wgmma that threads copy, because TMA cannot gather rows.
template <class Element, int PANELS>
struct CopiedTile : RowCopies<CopiedTile<Element, PANELS>, Element, kSparseTile, PANELS * kPanel> {
  Tile<kSparseTile, PANELS * kPanel> tile;

  DEVICE u32 address(int row, int column) const { return tile.chunk(row, column); }
};

// Lets wgmma read what any thread has copied or stored so far.
DEVICE void publish_to_block() {
  fence_async();
  sync_block();
}
