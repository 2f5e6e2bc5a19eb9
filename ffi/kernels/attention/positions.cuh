// Arrays with a vector for each (batch, head, position), such as queries or keys, and the two ways
// in which a tile of them reaches shared memory.
#pragma once

#include "common/padded_tile.cuh"
#include "common/tile.cuh"

// Consecutive positions of one head. Those from `length` on are padding, which may hold anything.
struct PositionRange {
  int batch, head, first, length;
  int begin = 0;  // No query sees those before it. Only a paged cache makes use of that.
};

// By plain addresses, for cp.async and for stores from registers.
template <class ELEMENT>
struct Positions {
  using Element = ELEMENT;

  Global<Element> array;
  i64 batch_stride, head_stride, position_stride;
  int size;

  DEVICE i64 start(int batch, int head, int position) const {
    return batch * batch_stride + head * head_stride + position * position_stride;
  }

  // A warp stores its 16 rows, from `feature` on.
  template <int WIDTH>
  DEVICE void store(const Fragment<WIDTH>& values, PositionRange range, int feature) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int position = range.first + values.row(half);
      values.store_row_in_sectors(half, array, start(range.batch, range.head, position) + feature,
                                  position < range.length ? size - feature : 0);
    }
  }
};

// A block's THREADS start copying the features from `feature` on. Padding becomes zeros.
template <int THREADS, bool WHOLE_LINES = false>
struct CopyByThreads {
  int feature = 0;

  template <class Tile, class Element>
  DEVICE void operator()(Tile& tile, const Positions<Element>& from, PositionRange range) const {
    const i64 first = from.start(range.batch, range.head, range.first) + feature;
    tile.template load<THREADS, WHOLE_LINES>(from.array, from.size - feature, [&](int row) {
      return RowInArray{first + row * from.position_stride, row < range.length - range.first};
    });
  }
};

// By a tensor map. The steps count vectors, and serve only a ragged map.
struct PositionsMap {
  TensorMap map;
  int batch_step, head_step, position_step;
};

// One thread starts a TMA load that completes on `barrier`. ONCE tells the L2 cache that nobody
// will read the tile again. If RAGGED, padding becomes zeros.
//
// TMA zeroes only what lies past the end of an axis, and each example has its own length. So a
// ragged map has the axes (feature, slide, vector, undo), with the strides
//
//   slide: kFar positions long, one position a step
//   vector: one vector a step, anywhere in the array
//   undo:   2^64 / kFar bytes less one position a step, so kFar steps go back kFar positions
//
// Take a tile of 4 rows, of which 3 are present. The box starts at slide = kFar - 3, so its last
// row lies past the end and is zeroed. With undo = kFar its rows are at -3, -2 and -1 positions
// from `vector`, which is therefore set just past the last row that is present.
//
// Starting the map kFar positions before the array would not do: to fill in zeros, TMA needs the
// memory at a map's start to exist.
template <bool RAGGED, bool ONCE = false>
struct CopyByTma {
  u32 barrier;
  int feature = 0;

  template <int ROWS, int COLUMNS>
  DEVICE void operator()(Tile<ROWS, COLUMNS>& tile, const PositionsMap& from,
                         PositionRange range) const {
    if constexpr (RAGGED) {
      ragged_box<ROWS>(tile, 0, from, range);
    } else {
      tile.template load<ONCE>(from.map, barrier, feature, range.head, range.first, range.batch);
    }
  }

  // Fills BOX of the tile's rows, from `row` on.
  template <int BOX, class Tile>
  DEVICE void ragged_box(Tile& tile, int row, const PositionsMap& from, PositionRange range) const {
    constexpr int kFar = 1 << 30;
    const int present = imax(imin(range.length - range.first, BOX), 0);
    const int end = range.batch * from.batch_step + range.head * from.head_step +
                    (range.first + present) * from.position_step;
    UNROLL for (int i = 0; i < Tile::kPanels; ++i) {
      tma_load<ONCE>(tile.panel(i, row), from.map, barrier, feature + i * kPanel, kFar - present,
                     end, kFar);
    }
  }
};
