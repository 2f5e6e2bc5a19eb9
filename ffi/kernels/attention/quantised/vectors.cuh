// Quantises queries or keys to INT8, each with a scale of its own.
// jaxplay/_ops/attention/eight_bits/reference.py gives the same arithmetic in `jnp`.
//
//   key:   round(R (k - centre) / scale)
//   query: round(R q / scale), and the offset q . centre, which the mainloop adds to its scores
//
// R flips some signs and takes the Hadamard transform. That leaves scores as they are, but for a
// factor of the head size, and spreads an outlying feature over all the others.
#pragma once

#include "attention/quantised/source.cuh"

template <class Config>
struct QuantiseVectors {
  static constexpr int kThreads = 256, kSize = Config::size;
  static constexpr int kOwn = 16, kLanes = kSize / kOwn;  // So many lanes share a vector.
  static constexpr int kAtOnce = kThreads / kLanes, kRounds = Config::tile / kAtOnce;
  // A query's scale multiplies the -inf of hidden scores, so it must not vanish.
  static constexpr float kLeastScale = 0x1p-60f;

  struct Arguments {
    QuantiserSource<Config> source;
    Global<float> centres;  // (example, key head, size)
    Global<int> examples;   // Of each query, if those of several examples are packed together.
    Positions<i8> output;
    // For queries (position, head, scale and offset). For keys (example, head, slot).
    Global<float> scales;
    FastDivmod group;  // The heads that share a centre.
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const auto& source = arguments.source;
    const auto work = source.own_work();
    if (!work.is_needed()) return;
    const int part = thread_index() % kLanes;
    const int first = work.tile * Config::tile + thread_index() / kLanes;
    // With few registers, other blocks' loads overlap this one's arithmetic.
    auto next = source.template load<kOwn>(work, first, part * kOwn);
    NO_UNROLL for (int round = 0; round < kRounds; ++round) {
      float values[kOwn];
      UNROLL for (int j = 0; j < kOwn; ++j) values[j] = value_at(next, j);
      const int position = first + round * kAtOnce;
      if (round + 1 < kRounds)
        next = source.template load<kOwn>(work, position + kAtOnce, part * kOwn);
      quantise(arguments, work, position, part, values);
    }
  }

 private:
  using Work = typename QuantiserSource<Config>::Work;

  static DEVICE void quantise(const Arguments& arguments, const Work& work, int position, int part,
                              float (&values)[kOwn]) {
    const auto& source = arguments.source;
    const int heads = source.heads.value;
    const bool counts = source.counts(work, position);
    const i64 token = i64(work.batch) * source.positions + position;
    const int example = arguments.examples && counts ? arguments.examples.load(token) : work.batch;
    const i64 head = arguments.group.quotient(example * heads + work.head);
    const auto centre =
        PackedVector<float, kOwn>::load(arguments.centres, head * kSize + part * kOwn);
    float offset = 0;
    UNROLL for (int j = 0; j < kOwn; ++j) {
      if constexpr (Config::is_query) offset = multiply_add(values[j], centre[j], offset);
      if constexpr (!Config::is_query) values[j] -= centre[j];
    }

    rotate(values, part);
    float largest = 0;
    UNROLL for (int j = 0; j < kOwn; ++j) largest = maximum_or_nan(largest, magnitude(values[j]));
    UNROLL for (int step = 1; step < kLanes; step *= 2) {
      largest = maximum_or_nan(largest, shuffle_xor(largest, step));
      if constexpr (Config::is_query) offset += shuffle_xor(offset, step);
    }
    // A vector that is not finite turns its own scores into NaN, which a mask can still hide.
    const float poison = largest - largest;
    const float scale = poison == 0 ? maximum(largest * (1.f / 127), kLeastScale) : 1;
    const float inverse = fast_reciprocal(scale);
    if (Config::is_query && !counts) return;

    Vector<u32, kOwn / 4> words;
    UNROLL for (int j = 0; j < kOwn; ++j) values[j] *= inverse;
    UNROLL for (int j = 0; j < kOwn; j += 4) {
      words.at[j / 4] = pack_bytes<i8>(values[j], values[j + 1], values[j + 2], values[j + 3]);
    }
    const auto& output = arguments.output;
    output.array.store(output.start(work.batch, work.head, position) + part * kOwn, words);
    if (part > 0) return;
    if constexpr (Config::is_query) {
      const Vector<float, 2> pair = {scale * (1.f / kSize), offset * inverse * kSize + poison};
      arguments.scales.store(2 * (token * heads + work.head), pair);
    } else {
      const i64 row = (i64(work.batch) * heads + work.head) * source.tiles.value * Config::tile;
      arguments.scales.store(row + position / 16 * 16 + slot_of_key(position % 16), scale + poison);
    }
  }

  static DEVICE void rotate(float (&values)[kOwn], int part) {
    const u32 signs = (part + 1) * 0x9E3779B1u;  // Its top 16 bits count.
    UNROLL for (int j = 0; j < kOwn; ++j) {
      values[j] = float_from(bits_of(values[j]) ^ (signs << j & 0x80000000));
    }
    UNROLL for (int step = 1; step < kOwn; step *= 2) {
      UNROLL for (int j = 0; j < kOwn; ++j) {
        if (j & step) continue;
        const float low = values[j], high = values[j + step];
        values[j] = low + high, values[j + step] = low - high;
      }
    }
    UNROLL for (int step = 1; step < kLanes; step *= 2) {
      const float sign = part & step ? -1 : 1;
      UNROLL for (int j = 0; j < kOwn; ++j) {
        values[j] = multiply_add(values[j], sign, shuffle_xor(values[j], step));
      }
    }
  }
};
