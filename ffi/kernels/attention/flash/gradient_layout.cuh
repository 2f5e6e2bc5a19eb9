// How the warpgroups share the query gradient of a tile.
#pragma once

#include "attention/gradients/query_sums.cuh"
#include "common/tile.cuh"

// It is computed transposed, in pieces of 64 features. Each piece is a warpgroup's fragment, so a
// warp holds a run of QuerySums' blocks.
template <int QUERIES, int HEAD_SIZE>
struct QueryGradientLayout {
  static constexpr int kPanels = ceil_div(HEAD_SIZE, kPanel);
  static constexpr int kPieces = imax(kPanels, 2);  // A lone panel is split by queries.
  static constexpr int kPieceQueries = kPanels == 1 ? QUERIES / 2 : QUERIES;
  static constexpr int kWarpFloats = 16 * kPieceQueries;
  using Piece = Fragment<kPieceQueries>;

  static constexpr int panel(int piece) { return kPanels == 1 ? 0 : piece; }
  static constexpr int first_query(int piece) { return kPanels == 1 ? piece * kPieceQueries : 0; }

  struct Run {
    i64 start;
    int blocks;  // That lie within the sums. It may be negative.
  };

  // The part of warp 0 to 3.
  static DEVICE Run run(const QuerySums& sums, int plane, int tile, int piece, int warp) {
    const int feature = panel(piece) * kPanel + 16 * warp;
    const int query = tile * QUERIES + first_query(piece);
    return {sums.start(plane, feature, query),
            imin(sums.blocks_from(feature, query), kPieceQueries / 8)};
  }

  // Where in that part this thread's values i to i + 3 lie.
  static DEVICE int thread_offset(int i) { return i * kWarp + 4 * lane_index(); }

  static DEVICE Vector<float, 4> four(const Piece& piece, int i) {
    return {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]};
  }
};

// A piece that is added to the sums straight from its registers, a few eighths at a time.
template <class Layout>
struct PieceInRegisters {
  typename Layout::Piece sums;
  Cursor<float> place = {Global<float>{}, 0};
  int blocks;

  DEVICE void aim(const QuerySums& to, typename Layout::Run run) {
    place = Cursor(to.array, run.start + Layout::thread_offset(0));
    blocks = run.blocks;
  }

  template <int BEGIN, int END>
  DEVICE void add() const {
    constexpr int kBlocks = Layout::Piece::kSize / 4;
    UNROLL for (int block = BEGIN * kBlocks / 8; block < END * kBlocks / 8; ++block) {
      if (block < blocks) place.add(block * QuerySums::kBlock, Layout::four(sums, 4 * block));
    }
  }
};
