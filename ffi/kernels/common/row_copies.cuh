// Copies rows from global memory into a tile with cp.async, by the first THREADS of a block.
#pragma once

#include "common/warp.cuh"

struct RowInArray {
  i64 start;
  bool present;
};

// A base of the tile's own class, whose `address(row, column)` says where each chunk goes.
template <class Layout, class Element, int ROWS, int COLUMNS>
struct RowCopies {
  static constexpr int kChunkColumns = 16 / sizeof(Element), kChunks = COLUMNS / kChunkColumns;

  // The threads start copying. `locate(row)` gives a RowInArray. Absent rows, and what lies past
  // `columns`, become zeros. WHOLE_LINES is for rows whose cache lines hold what other blocks will
  // soon read: memory serves one request for a line faster than several for its parts.
  template <int THREADS, bool WHOLE_LINES = false, class Locate>
  DEVICE void load(Global<Element> source, int columns, Locate locate) {
    for_own_rows<THREADS>([&](int row, int first) {
      const RowInArray from = locate(row);
      const Cursor cursor(source, from.start + first);
      for_own_columns(first, [&](int step) {
        copy_chunk<16, kThroughL1<THREADS>, WHOLE_LINES>(
            place(row, first + step), cursor.ahead(step), from.present && first + step < columns);
      });
    });
  }

  // The same for rows that lie anywhere, `step_bytes` apart. `locate(row)` gives a row's number, or
  // -1. It may load, so every row is located before the first copy, which loads cannot pass.
  //
  // Several lanes copy each row, but only one locates it: lane n takes the warp's nth row.
  template <int THREADS, class Locate>
  DEVICE void gather(Cursor<Element> source, int step_bytes, int columns, Locate locate) {
    constexpr int kRowsAtOnce = THREADS / kRowLanes, kWarpRows = kWarp / kRowLanes;
    constexpr int kPasses = ceil_div(ROWS, kRowsAtOnce);
    const u32 lane = lane_index(), first_row = u32(thread_index()) / kWarp * kWarpRows;
    int numbers[ceil_div(kPasses, kRowLanes)], own[kPasses];
    UNROLL for (int pass = 0; pass < kPasses; pass += kRowLanes) {
      const int row = (pass + lane / kWarpRows) * kRowsAtOnce + first_row + lane % kWarpRows;
      numbers[pass / kRowLanes] = locate(imin(row, ROWS - 1));
    }
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      own[pass] =
          shuffle(numbers[pass / kRowLanes], pass % kRowLanes * kWarpRows + lane / kRowLanes);
    }
    int pass = 0;
    for_own_rows<THREADS>([&](int row, int first) {
      const int number = own[pass++];
      const auto cursor = source.ahead(first).moved(imax(number, 0), step_bytes);
      for_own_columns(first, [&](int step) {
        copy_chunk<16, kThroughL1<THREADS>>(place(row, first + step), cursor.ahead(step),
                                            number >= 0 && first + step < columns);
      });
    });
  }

 protected:
  DEVICE u32 place(int row, int column) const {
    return static_cast<const Layout*>(this)->address(row, column);
  }

  // Up to eight lanes span a row, 128 bytes at a time. A thread thus has few rows to locate.
  static constexpr int kRowLanes = kChunks >= 5 ? 8 : kChunks == 3 ? 4 : kChunks;

  // A PaddedTile leaves every other row 16 bytes off a sector, and a copy that bypasses the L1
  // cache then reads each sector of that row twice from L2. Small blocks wait for memory, and gain
  // by the L1 cache. Large ones lose, because it takes bandwidth from shared memory.
  template <int THREADS>
  static constexpr bool kThroughL1 = THREADS <= 2 * kWarp;

  template <int THREADS, class Visit>
  static DEVICE void for_own_rows(Visit visit) {
    constexpr int kRowsAtOnce = THREADS / kRowLanes;
    const u32 thread = thread_index();
    UNROLL for (int first = 0; first < ROWS; first += kRowsAtOnce) {
      const int row = first + thread / kRowLanes;
      if (first + kRowsAtOnce <= ROWS || row < ROWS) visit(row, thread % kRowLanes * kChunkColumns);
    }
  }

  template <class Visit>
  static DEVICE void for_own_columns(int first, Visit visit) {
    constexpr int kSpan = kRowLanes * kChunkColumns;
    UNROLL for (int step = 0; step < COLUMNS; step += kSpan) {
      if (step + kSpan <= COLUMNS || first + step < COLUMNS) visit(step);
    }
  }
};
