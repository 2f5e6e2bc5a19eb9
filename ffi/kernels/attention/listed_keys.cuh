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

  // The index of key `lane % 16` of a warp's 16, or -1.
  DEVICE int own_index(PositionRange range) const { return index_at(range, lane_index() % 16); }

  // A warp adds the gradients of its 16 keys, from `feature` on, to sums of `size` features.
  //
  // The L2 cache takes atomics by the cache line. So lanes trade values twice, after which each has
  // four features of one key, and each eight have 32.
  template <int WIDTH>
  DEVICE void scatter(Sums sums, int size, const Fragment<WIDTH>& gradients, PositionRange range,
                      int own_index, int feature) const {
    const int lane = lane_index();
    feature += lane % 2 * 8 + lane / 2 % 2 * 4;
    const i64 pool = i64(per_pool.quotient(range.batch)) * pool_keys;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int index[2] = {shuffle(own_index, 8 * half + lane / 8 * 2),
                            shuffle(own_index, 8 * half + lane / 8 * 2 + 1)};
      UNROLL for (int first = 0; first < WIDTH; first += 32) {
        Vector<float, 4> fours[2];
        UNROLL for (int i = 0; i < 8; ++i) {
          const int value = first / 2 + i / 2 * 4 + 2 * half + i % 2;
          fours[i / 4].at[i % 4] = value < gradients.kSize ? gradients[value] : 0;
        }
        UNROLL for (int i = 0; i < 4; ++i)
            trade(fours[i / 2].at[i % 2], fours[i / 2].at[2 + i % 2], 1);
        UNROLL for (int i = 0; i < 4; ++i) trade(fours[0].at[i], fours[1].at[i], 4);
        const int column = first + lane / 4 % 2 * 16;
        UNROLL for (int row = 0; row < 2; ++row) {
          if (index[row] < 0 || column >= WIDTH || feature + column >= size) continue;
          const i64 at = ((pool + index[row]) * heads + range.head) * size + feature + column;
          if constexpr (EXACT) {
            UNROLL for (int j = 0; j < 4; ++j) add_to_sum(sums, at + j, fours[row].at[j]);
          } else {
            sums.add(at, fours[row]);
          }
        }
      }
    }
  }

  // A block's THREADS bring a whole list into the L2 cache.
  template <int THREADS>
  DEVICE void prefetch(int batch, int head) const {
    for (int i = kWarp * thread_index(); i < indices.columns; i += kWarp * THREADS)
      indices.array.prefetch(indices.row_start(batch, head, 0) + i);
  }

 private:
  // Of two lanes that differ in this bit, the lower gives its `second` for the other's `first`.
  static DEVICE void trade(float& first, float& second, int bit) {
    const bool is_upper = lane_index() & bit;
    const float received = shuffle_xor(is_upper ? first : second, bit);
    first = is_upper ? received : first, second = is_upper ? second : received;
  }

  // The key that a row of the range stands for, or -1.
  DEVICE int index_at(PositionRange range, int row) const {
    const int index =
        indices.load(indices.row_start(range.batch, range.head, 0), range.first + row);
    return range.first + row < range.length && is_below(index, pool_keys) ? index : -1;
  }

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
