// First kernel of the backward. A block gathers the row statistics of one tile of queries and
// clears its query gradient.
#pragma once

#include "attention/flash/gradient_layout.cuh"
#include "attention/score_gradients.cuh"

template <class Config>
struct FlashBackwardPrepare {
  using Element = typename Config::Element;
  static constexpr int kQueries = Config::queries;
  static constexpr int kLanesPerRow = 8, kRowsAtOnce = 16;
  static constexpr int kThreads = kLanesPerRow * kRowsAtOnce;
  using Layout = QueryGradientLayout<kQueries, Config::head_size>;
  using Eight = Vector<u32, 4>;

  struct Arguments {
    Global<Element> output, output_gradient;
    i64 batch_stride, head_stride, query_stride;
    Global<float> log_sum_exp, remainder, log_sum_exp_gradient;  // (batch, head, query)
    Global<float> statistics, query_gradient;
    Global<int> taken;  // The schedule's counter.
    FastDivmod tiles, heads;
    int queries, value_size;
  };

  struct Storage {};

  static DEVICE float dot(const Eight& a, const Eight& b) {
    float sum = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto x = unpack<Element>(a.at[i]), y = unpack<Element>(b.at[i]);
      sum = multiply_add(x.at[0], y.at[0], multiply_add(x.at[1], y.at[1], sum));
    }
    return sum;
  }

  static DEVICE void run(const Arguments& arguments) {
    int batch = block_index();
    const int head = arguments.heads.divmod(batch);
    const int tile = arguments.tiles.divmod(batch);
    const i64 batch_head = i64(batch) * arguments.heads.value + head;
    const i64 scratch_tile = batch_head * arguments.tiles.value + tile;
    const int part = thread_index() % kLanesPerRow, first_row = thread_index() / kLanesPerRow;

    // delta = rowsum(O dO). All loads come before the first store, so that they are in flight
    // together.
    float delta[kQueries / kRowsAtOnce] = {};
    UNROLL for (int i = 0; i < kQueries / kRowsAtOnce; ++i) {
      const int query = imin(tile * kQueries + first_row + i * kRowsAtOnce, arguments.queries - 1);
      const i64 row = batch * arguments.batch_stride + head * arguments.head_stride +
                      query * arguments.query_stride;
      UNROLL for (int panel = 0; panel < Config::value_size; panel += kPanel) {
        const int column = panel + 8 * part;
        const i64 at = row + imin(column, arguments.value_size - 8);
        const float sum = dot(arguments.output.template load<Eight>(at),
                              arguments.output_gradient.template load<Eight>(at));
        if (column < arguments.value_size) delta[i] += sum;
      }
    }

    // Each of a row's lanes finishes one of its rows.
    static_assert(kQueries / kRowsAtOnce <= kLanesPerRow);
    float own_delta = 0;
    UNROLL for (int i = 0; i < kQueries / kRowsAtOnce; ++i) {
      const float sum = quad_sum(delta[i] + shuffle_xor(delta[i], 4));
      if (i == part) own_delta = sum;
    }
    if (const int row = first_row + part * kRowsAtOnce; row < kQueries) {
      const int query = tile * kQueries + row;
      const i64 at = batch_head * arguments.queries + query;
      const float log_sum_exp =
          query < arguments.queries ? arguments.log_sum_exp.load(at) : -kInfinity;
      const bool sees_keys = log_sum_exp != -kInfinity;
      if (sees_keys && arguments.log_sum_exp_gradient) {
        own_delta -= arguments.log_sum_exp_gradient.load(at);
      }
      auto store = [&](int field, float value) {
        arguments.statistics.store(
            scratch_tile * Statistics::kFields * kQueries + Statistics::index(row, field), value);
      };
      const float shift = sees_keys && is_far<Element>(log_sum_exp) ? log_sum_exp : 0;
      const float offset =
          sees_keys ? (log_sum_exp - shift + arguments.remainder.load(at)) * kLog2e : kInfinity;
      store(Statistics::kOffset, offset);
      store(Statistics::kDelta, sees_keys ? own_delta : 0);
      store(Statistics::kShift, shift);
    }

    UNROLL for (int i = 0; i < Layout::kTileFloats; i += 4 * kThreads) {
      arguments.query_gradient.store(scratch_tile * Layout::kTileFloats + i + 4 * thread_index(),
                                     Vector<float, 4>{});
    }
    if (block_index() == 0 && thread_index() == 0) arguments.taken.store(0, 0);
  }
};
