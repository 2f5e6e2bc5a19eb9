// Which scores count. Every kind of mask belongs here, for the forward and the backward alike.
#pragma once

#include "common/fragment.cuh"

struct Range {
  int begin, end;
};

// A score is visible when it lies within the lengths and lowest <= column - row <= highest. Causal
// masks, windows and offsets are all such bands. Rows are queries; the backward transposes.
struct alignas(16) Band {
  int rows, columns;
  int lowest, highest;

  DEVICE Band transposed() const { return {columns, rows, -highest, -lowest}; }

  // The columns that any of `count` rows sees.
  DEVICE Range visible_columns(int row, int count) const {
    if (row >= rows) return {0, 0};
    return {larger(row + lowest, 0), smaller(smaller(row + count, rows) + highest, columns)};
  }

  // The tiles of COLUMNS that ROWS rows must visit. There is always one, if only to give zeros.
  template <int ROWS, int COLUMNS>
  DEVICE Range visible_tiles(int row) const {
    const Range seen = visible_columns(row, ROWS);
    if (seen.begin >= seen.end) return {0, 1};
    return {seen.begin / COLUMNS, ceil_div(seen.end, COLUMNS)};
  }

  // Whether a tile hides anything.
  template <int ROWS, int COLUMNS>
  DEVICE bool crosses(int row, int column) const {
    return row + ROWS > rows || column + COLUMNS > columns || column - (row + ROWS - 1) < lowest ||
           column + COLUMNS - 1 - row > highest;
  }

  // Overwrites what is hidden in a warp's 16 rows, whose corner is (row, column).
  template <int N>
  DEVICE void apply(Fragment<N>& scores, int row, int column, float hidden) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Range seen = visible_columns(row + scores.row(half), 1);
      const int begin = seen.begin - column - scores.first_column();
      const u32 width = larger(seen.end - seen.begin, 0);
      UNROLL for (int i = 0; i < scores.kSize; ++i) {
        if (scores.half(i) == half && u32(scores.column_step(i) - begin) >= width)
          scores[i] = hidden;
      }
    }
  }
};
