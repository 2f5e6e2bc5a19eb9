// A warp's patch of the bias on its way into the scores, and the bias's gradient.
#pragma once

#include "attention/problem.cuh"

// The bias goes through shared memory, because loading it in a fragment's order would touch eight
// cache lines for every 128 bytes. It lies there as in global memory: (query, key).
template <class Bias, int N, bool TRANSPOSED>
struct alignas(16) BiasBuffer {
  static constexpr int kQueries = TRANSPOSED ? N : 16, kKeys = TRANSPOSED ? 16 : N;
  static constexpr int kChunkKeys = 16 / sizeof(Bias), kChunks = kKeys / kChunkKeys;
  // The padding spreads what a warp reads at once over all banks.
  static constexpr int kRowBytes = 16 * kChunks + (sizeof(Bias) == 4 && !TRANSPOSED ? 32 : 16);
  u8 bytes[kQueries * kRowBytes];

  // Starts one group of copies.
  template <class Patch>
  DEVICE void fetch(const Patch& patch) {
    constexpr int kRowLanes = kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;
    const auto& bias = patch.problem.bias;
    const int first_key = TRANSPOSED ? patch.row(0).position : patch.column;
    const i64 plane = bias.row_start(patch.batch, patch.head, 0);
    sync_warp();  // Every lane has read the previous patch.
    UNROLL for (int i = 0; i < kQueries; i += kWarp / kRowLanes) {
      const int row = i + lane_index() / kRowLanes;
      const Row query = TRANSPOSED ? Row{patch.head, patch.column + row} : patch.row(row);
      const i64 start = plane + bias.offset(query.head - patch.head, query.position);
      UNROLL for (int j = 0; j < kChunks; j += kRowLanes) {
        const int key = (j + lane_index() % kRowLanes) * kChunkKeys;
        copy_chunk(address(row, key), bias.array,
                   bias.template index<Vector<u32, 4>>(start, first_key + key));
      }
    }
    commit_copies();
  }

  // scores = scores * factor + bias, where -inf hides even a NaN. LATER groups of copies were
  // started since `fetch`.
  template <int LATER>
  DEVICE void add_to(Fragment<N>& scores, float factor) const {
    wait_copies<LATER>();
    sync_warp();
    for_each_value([&](int i, float bias) { scores[i] = multiply_add(scores[i], factor, bias); });

    // Looking for a NaN costs a quarter of what guarding each sum would.
    float probes[2] = {};
    UNROLL for (int i = 0; i < scores.kSize; i += 2) {
      probes[i / 2 % 2] = multiply_add(scores[i], scores[i + 1], probes[i / 2 % 2]);
    }
    if (ballot(probes[0] != probes[0] || probes[1] != probes[1])) {
      for_each_value([&](int i, float bias) { scores[i] = bias == -kInfinity ? bias : scores[i]; });
    }
  }

 private:
  template <class Visit>
  DEVICE void for_each_value(Visit visit) const {
    UNROLL for (int column = 0; column < N; column += 16) {
      const Fragment<16> bias = read(column);
      UNROLL for (int i = 0; i < bias.kSize; ++i) visit(column / 2 + i, bias[i]);
    }
  }

  DEVICE u32 address(int query, int key) const {
    return shared_address(this) + query * kRowBytes + key * sizeof(Bias);
  }

  DEVICE Fragment<16> read(int column) const {
    Fragment<16> bias;
    if constexpr (sizeof(Bias) == 2) {
      const int lane = lane_index();
      u32 pairs[4];
      load_matrices<TRANSPOSED>(
          pairs, TRANSPOSED ? address(column + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8)
                            : address(lane % 16, column + lane / 16 * 8));
      UNROLL for (int i = 0; i < 8; ++i) bias[i] = unpack<Bias>(pairs[i / 2]).at[i % 2];
    } else {
      UNROLL for (int i = 0; i < 8; i += 2) {
        const int row = bias.row(bias.half(i)),
                  at = column + bias.first_column() + bias.column_step(i);
        if constexpr (TRANSPOSED) {
          UNROLL for (int j = 0; j < 2; ++j) bias[i + j] = load_shared<float>(address(at + j, row));
        } else {
          const auto pair = load_shared<Vector<float, 2>>(address(row, at));
          bias[i] = pair.at[0], bias[i + 1] = pair.at[1];
        }
      }
    }
    return bias;
  }
};

template <class Config, int N, bool TRANSPOSED>
using BiasBufferIf = If<Config::has_bias, BiasBuffer<typename Config::Bias, N, TRANSPOSED>>;

// Adds a transposed patch to the float32 sums, which are blocks of 16 keys by 8 queries in register
// order. If all queries share the bias, a row of blocks has two, one for each warpgroup that can
// hold these keys. Then every sum has one writer, and repeats bit for bit.
template <class Patch, int N>
DEVICE void add_bias_gradient(const Fragment<N>& gradients, const Patch& patch) {
  constexpr int kBlock = 16 * 8;
  const auto& sums = patch.problem.bias_gradient;
  const i64 first =
      sums.row_start(patch.batch, patch.head, patch.row(0).position / 16) + 4 * lane_index();
  if constexpr (Patch::Config::queries_share_bias) {
    Vector<float, 4> total = {};
    UNROLL for (int i = 0; i < gradients.kSize; ++i) total.at[i % 4] += gradients[i];
    sums.array.add(first + patch.column / N % 2 * kBlock, total);
  } else {
    UNROLL for (int i = 0; i < gradients.kSize; i += 4) {
      sums.array.add(first + i64(patch.column / 8) * kBlock + i / 4 * kBlock,
                     {gradients[i], gradients[i + 1], gradients[i + 2], gradients[i + 3]});
    }
  }
}
