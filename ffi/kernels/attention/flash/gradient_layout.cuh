// The float32 sums of the query gradient that the backward's three kernels share, per (batch, head,
// tile of queries).
#pragma once

#include "common/tile.cuh"

// The query gradient is summed transposed, in pieces of 64 features. Each piece is a warpgroup's
// fragment, kept in register order so that warps move it in contiguous vectors.
template <int QUERIES, int HEAD_SIZE>
struct QueryGradientLayout {
  static constexpr int kPanels = ceil_div(HEAD_SIZE, kPanel);
  static constexpr int kPieces = imax(kPanels, 2);  // A lone panel is split by queries.
  static constexpr int kPieceQueries = kPanels == 1 ? QUERIES / 2 : QUERIES;
  static constexpr int kWarpFloats = 16 * kPieceQueries;
  static constexpr int kTileFloats = kPieces * 4 * kWarpFloats;
  using Piece = Fragment<kPieceQueries>;

  static constexpr int panel(int piece) { return kPanels == 1 ? 0 : piece; }
  static constexpr int first_query(int piece) { return kPanels == 1 ? piece * kPieceQueries : 0; }

  // Where the part of warp 0 to 3 starts.
  static DEVICE i64 warp_offset(int tile, int piece, int warp) {
    return i64(tile) * kTileFloats + (4 * piece + warp) * kWarpFloats;
  }

  // Where in that part this thread's values i to i + 3 lie.
  static DEVICE int thread_offset(int i) { return i * kWarp + 4 * lane_index(); }
};
