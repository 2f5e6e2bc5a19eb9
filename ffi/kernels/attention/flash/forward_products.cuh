// The two products of the forward's mainloop, S = Q K^T and O += P V, in 16 bits or in 8.
#pragma once

#include "attention/kv_loader.cuh"
#include "attention/problem.cuh"
#include "common/gemm.cuh"

template <class Config>
struct WideProducts {
  using Element = typename Config::Element;
  using Scores = Fragment<Config::keys>;
  using Output = Fragment<Config::value_size>;
  using QueryTile = Tile<64 * Config::warpgroups, Config::head_size>;
  using KeyTile = Tile<Config::keys, Config::head_size>;
  using ValueTile = Tile<Config::keys, Config::value_size>;

  PackedFragment<Config::keys> weights;

  template <class Queries>
  static DEVICE void multiply_keys(Scores& scores, Queries queries, const KeyTile& keys) {
    gemm<Element, Config::head_size>(scores, queries, keys.rows(), false);
  }

  DEVICE void keep_weights(const Scores& scores) { weights = scores.template packed<Element>(); }

  // Issues P V.
  DEVICE void multiply_values(Output& output, const ValueTile& values) {
    wgmma_fence(weights, output);
    gemm<Element>(output, weights, values.columns(), true);
    wgmma_commit();
  }
};

// The operands that the kernels of attention/quantised/ have written.
template <class Config>
struct QuantisedOperands {
  PositionsMap key, value;                // A tile of values has a row for each channel.
  Global<float> key_scales;               // (example, key head, slot)
  Global<Vector<float, 2>> query_scales;  // (token, head). Each has its offset beside it.
  Global<float> value_scales;             // (example, key head, channel). It may be absent.
  int key_heads, slots, tokens;

  template <class Tile, class Copy>
  DEVICE void load_keys(Tile& tile, PositionRange range, Copy copy) const {
    copy(tile, key, range);
  }

  DEVICE void load_key_scales(u32 destination, PositionRange range, u32 barrier) const {
    const i64 first = (i64(range.batch) * key_heads + range.head) * slots + range.first;
    bulk_load(destination, key_scales, first, Config::keys * sizeof(float), barrier);
  }

  template <class Tile, class Copy>
  DEVICE void load_values(Tile& tile, PositionRange range, Copy copy) const {
    range.first = range.first / Config::keys * Config::value_size;
    copy(tile, value, range);
  }
};

// Scores are INT8 products, and weights and values are FP8. Tensor cores keep only 14 bits of an
// FP8 sum, which would lose a long context. So each tile's P V starts from zero, and joins O in
// float32.
template <class Config>
struct QuantisedProducts {
  static constexpr int kKeys = Config::keys, kValue = Config::value_size;
  // The columns of P V that the registers have room for at once.
  static constexpr int kPiece = Config::warpgroups > 2 ? 64 : imin(kValue, 128);
  using Scores = Fragment<kKeys>;
  using Output = Fragment<kValue>;
  using QueryTile = Tile<64 * Config::warpgroups, Config::head_size / 2>;
  using KeyTile = Tile<kKeys, Config::head_size / 2>;
  using ValueTile = Tile<kValue, kKeys / 2>;

  float query_scales[2], offsets[2];

  // `first_token` is that of the tile's first row.
  DEVICE void start_rows(const QuantisedOperands<Config>& from, const Patch<Config>& patch,
                         int first_token) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Row row = patch.own_row(half);
      const int token = imin(first_token + row.position - patch.tile_row, from.tokens - 1);
      const auto pair = from.query_scales.load(i64(token) * patch.problem.heads + row.head);
      query_scales[half] = pair.at[0], offsets[half] = pair.at[1];
    }
  }

  template <class Queries>
  static DEVICE void multiply_keys(Scores& scores, Queries queries, const KeyTile& keys) {
    gemm<i8, Config::head_size / 2>(scores, queries, keys.rows(), false);
  }

  // Turns the integer sums into scores, which still lack the `query_scales`.
  DEVICE void dequantise(Scores& scores, u32 key_scales) const {
    UNROLL for (int first = 0; first < scores.kSize; first += 8) {
      const auto four =
          load_shared<Vector<float, 4>>(key_scales + 8 * first + lane_index() % 4 * 16);
      UNROLL for (int i = first; i < first + 8; ++i) {
        const float sum = int(bits_of(scores[i]));
        scores[i] = multiply_add(sum, four.at[i % 2 + i / 4 % 2 * 2], offsets[scores.half(i)]);
      }
    }
  }

  // O = O rescale + P V. meanwhile() runs while the last GEMM is in flight.
  template <class Meanwhile>
  static DEVICE void add_values(Output& output, const float (&rescale)[2], const Scores& scores,
                                const ValueTile& values, Meanwhile meanwhile) {
    PackedFragment<kKeys / 2> weights;
    UNROLL for (int word = 0; word < kKeys / 8; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights.pairs[word] =
          pack_bytes<Float8E4M3>(scores[i], scores[i + 1], scores[i + 4], scores[i + 5]);
    }
    UNROLL for (int column = 0; column < kValue; column += kPiece) {
      Fragment<kPiece> piece;
      wgmma_fence(weights);
      gemm<typename Config::Stored>(piece, weights, values.rows(column), false);
      wgmma_commit();
      if (column + kPiece == kValue) meanwhile();
      wgmma_wait<0>(piece);
      UNROLL for (int i = 0; i < piece.kSize; ++i) {
        float& sum = output[column / 2 + i];
        sum = multiply_add(sum, rescale[piece.half(i)], piece[i]);
      }
    }
  }

  static DEVICE void scale_channels(Output& output, const QuantisedOperands<Config>& from,
                                    int batch, int key_head) {
    if (!from.value_scales) return;
    const i64 first = (i64(batch) * from.key_heads + key_head) * kValue + output.first_column();
    UNROLL for (int i = 0; i < output.kSize; i += 4) {
      const auto pair =
          from.value_scales.template load<Vector<float, 2>>(first + output.column_step(i));
      UNROLL for (int j = 0; j < 4; ++j) output[i + j] *= pair.at[j % 2];
    }
  }
};

template <class Config>
using ForwardProducts = Either<Config::quantised, QuantisedProducts<Config>, WideProducts<Config>>;
