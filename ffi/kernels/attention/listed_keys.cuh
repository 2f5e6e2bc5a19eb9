// Keys and values that each example picks from a pool by a list of indices, behind the interface of
// a KvLoader. In sparse attention an example is one token, and its heads make up a tile's rows.
//
// An index outside the pool gives zeros, and receives no gradient. The caller masks its scores.
#pragma once

#include "attention/positions.cuh"
#include "attention/problem.cuh"

// If EXACT, the gradients are summed as integers, which no order of additions can change.
template <class Element, bool EXACT = false>
struct ListedKeys {
  using Sums = Global<Either<EXACT, u64, float>>;

  Positions<Element> key, value;  // A pool stands where an example does in plain arrays.
  Matrices<int> indices;          // One row for each example and key head.
  Sums key_sums, value_sums;      // (pool, key, head, feature), in the backward.
  FastDivmod per_pool;            // Examples.
  int pool_keys, heads;

  template <class Tile, class Copy>
  DEVICE void load_keys(Tile& tile, PositionRange range, Copy copy) const {
    load(tile, key, range, copy);
  }

  template <class Tile, class Copy>
  DEVICE void load_values(Tile& tile, PositionRange range, Copy copy) const {
    load(tile, value, range, copy);
  }

  // A warp adds the gradients of its 16 keys, from `feature` on, to sums of `size` features.
  // Neighbouring lanes swap pairs, so that each has four features of one key.
  template <int WIDTH>
  DEVICE void scatter(Sums sums, int size, const Fragment<WIDTH>& gradients, PositionRange range,
                      int feature) const {
    const bool odd = lane_index() % 2;
    const int index = index_at(range, gradients.row(odd));
    const i64 vector =
        (i64(per_pool.quotient(range.batch)) * pool_keys + index) * heads + range.head;
    UNROLL for (int i = 0; i < gradients.kSize; i += 4) {
      Vector<float, 4> four;
      UNROLL for (int j = 0; j < 2; ++j) {
        const float swapped = shuffle_xor(odd ? gradients[i + j] : gradients[i + 2 + j], 1);
        four.at[j] = odd ? swapped : gradients[i + j];
        four.at[2 + j] = odd ? gradients[i + 2 + j] : swapped;
      }
      const int column = feature + gradients.column_step(i) + lane_index() % 4 / 2 * 4;
      if (index < 0 || column >= size) continue;
      if constexpr (EXACT) {
        UNROLL for (int j = 0; j < 4; ++j) add_to_sum(sums, vector * size + column + j, four.at[j]);
      } else {
        sums.add(vector * size + column, four);
      }
    }
  }

  // A block's THREADS bring a whole list into the L2 cache.
  template <int THREADS>
  DEVICE void prefetch(int batch, int head) const {
    for (int i = kWarp * thread_index(); i < indices.columns; i += kWarp * THREADS)
      indices.array.prefetch(indices.row_start(batch, head, 0) + i);
  }

  // The key that a row of the range stands for, or -1.
  DEVICE int index_at(PositionRange range, int row) const {
    const int index =
        indices.load(indices.row_start(range.batch, range.head, 0), range.first + row);
    return range.first + row < range.length && is_below(index, pool_keys) ? index : -1;
  }

 private:
  template <class Tile, int THREADS>
  DEVICE void load(Tile& tile, const Positions<Element>& from, PositionRange range,
                   CopyByThreads<THREADS> copy) const {
    const i64 start = from.start(per_pool.quotient(range.batch), range.head, 0);
    const Cursor head(from.array, start + copy.feature);
    const int step_bytes = from.position_stride * sizeof(Element);
    tile.template gather<THREADS>(head, step_bytes, from.size - copy.feature,
                                  [&](int row) { return index_at(range, row); });
  }
};
