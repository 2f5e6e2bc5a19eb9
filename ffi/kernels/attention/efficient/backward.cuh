// Attention backward on mma.sync. One variant keeps queries and gives dQ = dS K. The other keeps
// keys and gives dK = dS Q and dV = P dO, from transposed scores. Both recompute P and dS.
#pragma once

#include "attention/efficient/block.cuh"
#include "attention/score_gradients.cuh"

template <class Config>
struct EfficientBackward {
  static constexpr bool kOfKeys = Config::of_keys;
  using Block = EfficientBlock<Config, kOfKeys, true>;
  using Storage = typename Block::Storage;
  using Scores = typename Block::Scores;
  static constexpr int kThreads = Block::kThreads;

  struct Arguments {
    BlockArguments<Config> block;
    Positions<typename Config::Element> head_gradient, value_gradient;  // dQ, or dK and dV.
    PerHead<float> gradient_scale;
    Global<float> statistics;  // (batch, head, padded query)
    int padded_queries;
  };

  static DEVICE void run(const Arguments& arguments) {
    Block block(arguments.block);
    Storage& shared = block.shared;
    const auto& problem = block.problem;
    Fragment<Config::head_size> head_gradient;
    Fragment<Config::value_size> value_gradient;
    head_gradient.clear();
    value_gradient.clear();

    block.mainloop([&] {
      const auto patch = block.patch();
      const i64 first = (i64(patch.batch) * problem.heads + patch.head) * arguments.padded_queries;
      auto statistics = [&](int i, int field) {
        if constexpr (kOfKeys) {
          const i64 at = (first + patch.own_column()) * Statistics::kFields +
                         Statistics::index(Scores::column_step(i / 4 * 4), field);
          return arguments.statistics.template load<Vector<float, 2>>(at).at[i % 2];
        } else {
          const int query = patch.own_row(Scores::half(i)).position;
          return arguments.statistics.load(first * Statistics::kFields +
                                           Statistics::index(query, field));
        }
      };

      const bool shifts = any_shift<kOfKeys ? Config::columns : 16>([&](int query) {
        query += kOfKeys ? patch.column : patch.row(0).position;
        return arguments.statistics.template load<Vector<float, 2>>(
            first * Statistics::kFields + Statistics::index(query, Statistics::kShift));
      });

      // P = exp(Q K^T - lse)
      ScoreGradients<Config, Config::columns> tile;
      block.multiply(tile.scores, shared.head_pair);
      const float factor =
          tile.make_logits(problem, block.scale, shared.bias[block.warp].template arrived<1>());
      apply_masks(tile.scores, patch, block.flags, [&] { return block.band; });
      if (shifts) tile.shift_logits(factor, statistics);
      tile.make_weights(factor, statistics);
      // dS = P (dO V^T - delta)
      block.multiply(tile.gradients, shared.value_pair);
      if (tile.kCanOverflow &&
          (tile.kCanHide || block.flags & (Step::kCrossesBand | Step::kCrossesArrays))) {
        tile.forget_hidden_overflows(0);
      }
      tile.differentiate(patch, statistics, block.slice == 0);
      // dV += P^T dO and dK += dS^T Q, or dQ += dS K
      if constexpr (kOfKeys) {
        block.accumulate(value_gradient, tile.scores, shared.value_pair);
      }
      block.accumulate(head_gradient, tile.gradients, shared.head_pair);
    });

    // Epilogue: the scale was left out of dS, and is applied once here.
    head_gradient.scale(arguments.gradient_scale.at(block.batch, 0));
    block.store(head_gradient, arguments.head_gradient);
    if constexpr (kOfKeys) {
      if constexpr (Config::has_dropout) value_gradient.scale(problem.dropout_gain);
      block.store(value_gradient, arguments.value_gradient);
    }
  }
};
