// The backward of sparse attention on latents, for Hopper. See latents.cuh.
//
// A token's heads pass for queries. A block keeps them, and their gradient, and loops over the
// token's keys. Scores are transposed (keys x queries), as in every backward. In each step:
//
//   S^T = K Q^T and dP^T = V dO^T   each warpgroup for half of the queries
//   dQ += dS K                      each for half of the features
//   dK + dV = dS^T Q + P^T dO       each for every other panel, added to the sums at the indices
//
// Shared memory has room for one tile of keys. The next is gathered during the last of these, whose
// atomics take most of the step.
#pragma once

#include "attention/flash/sparse/latents.cuh"
#include "attention/gradients/score_gradients.cuh"

template <class Config>
struct SparseBackward {
  using Element = typename Config::Element;
  static constexpr int kThreads = 2 * kWarpgroup, kOwnQueries = kSparseTile / 2;
  static constexpr int kHeadPanels = ceil_div(Config::head_size, kPanel);
  static constexpr int kValuePanels = ceil_div(Config::value_size, kPanel);
  static constexpr int kOwnPanels = ceil_div(kHeadPanels, 2);  // Both sum a middle one.
  static constexpr int kStatistics = Statistics::kFields * kSparseTile;

  struct Arguments {
    Positions<Element> query, output_gradient;
    ListedKeys<Element, Config::ordered> kv;  // The latents' gradient goes to its `key_sums`.
    Positions<float> query_gradient;
    PerHead<float> query_gradient_scale;
    Problem<Config> problem;  // Its tiles' states are those of a forward.
    Global<float> statistics;
    FastDivmod query_tiles, heads;
  };

  struct Storage {
    CopiedTile<Element, kHeadPanels> queries, keys;
    CopiedTile<Element, kValuePanels> output_gradient;
    Tile<kSparseTile, kSparseTile> weights, score_gradients;
    float statistics[kStatistics];
  };

  struct Block {
    const Arguments& arguments;
    const int batch, head, query;
    const Problem<Config>& problem = arguments.problem;
    Storage& shared = shared_storage<Storage>();
    const int warpgroup = warp_index() / 4, first_row = warp_index() % 4 * 16;
    const float scale = problem.scale.at(batch, 0);
    TileIterator<Config, kSparseTile> steps{
        problem, problem.band.at(batch, 0), batch, head, query, kSparseTile, {0, 1}};
    Fragment<kOwnPanels * kPanel> query_gradient;

    DEVICE void run() {
      load_queries();
      gather_keys();
      query_gradient.clear();
      const int first_panel = warpgroup * (kHeadPanels - kOwnPanels);
      Step step;
      NO_UNROLL do {
        step = steps.next();
        const PositionRange own_keys = steps.keys(batch, head, step.column + first_row);
        const int index = arguments.kv.own_index(own_keys);
        commit_copies(), wait_copies<0>();
        publish_to_block();  // Also, no warp still reads the last P or dS.
        differentiate(step, index);
        publish_to_block();

        wgmma_fence(query_gradient);
        gemm<Element, kSparseTile>(query_gradient, shared.score_gradients.columns(),
                                   shared.keys.tile.columns(first_panel), true);
        wgmma_commit();
        wgmma_wait<0>(query_gradient);
        sync_block();  // No warp still reads the keys.
        if (!(step.flags & Step::kLast)) gather_keys();
        NO_UNROLL for (int panel = warpgroup; panel < kHeadPanels; panel += 2)
            add_latent_gradient(own_keys, index, panel);
      }
      while (!(step.flags & Step::kLast));

      query_gradient.scale(arguments.query_gradient_scale.at(batch, 0));
      arguments.query_gradient.store(
          query_gradient, {batch, head, query + first_row, problem.queries}, first_panel * kPanel);
    }

    DEVICE void load_queries() {
      arguments.kv.template prefetch<kThreads>(batch, head);
      const PositionRange range = {batch, head, query, problem.queries};
      CopyByThreads<kThreads>{}(shared.queries, arguments.query, range);
      CopyByThreads<kThreads>{}(shared.output_gradient, arguments.output_gradient, range);
      if (const int own = 4 * thread_index(); own < kStatistics) {
        copy_chunk(shared_address(shared.statistics + own), arguments.statistics,
                   i64(block_index()) * kStatistics + own);
      }
    }

    DEVICE void gather_keys() {
      arguments.kv.load_keys(shared.keys, steps.keys(batch, head, steps.column()),
                             CopyByThreads<kThreads>{});
    }

    // Stores P = exp(S - lse) and dS = P (dP - delta).
    DEVICE void differentiate(Step step, int index) {
      const int first_query = warpgroup * kOwnQueries;
      ScoreGradients<Config, kOwnQueries> tile;
      wgmma_fence();
      gemm<Element, Config::head_size>(tile.scores, shared.keys.tile.rows(),
                                       shared.queries.tile.rows(first_query), false);
      gemm<Element, Config::value_size>(tile.gradients, shared.keys.tile.rows(),
                                        shared.output_gradient.tile.rows(first_query), false);
      wgmma_commit();
      const bool is_padding[2] = {shuffle(index, tile.scores.row(0)) < 0,
                                  shuffle(index, tile.scores.row(1)) < 0};
      wgmma_wait<0>(tile.scores, tile.gradients);

      const Patch<Config> patch = {problem,     batch,     head,
                                   step.column, first_row, query + first_query};
      const SharedStatistics<kOwnQueries> statistics(shared_address(shared.statistics),
                                                     first_query);
      const float factor = tile.make_logits(patch, scale, Nothing{});
      UNROLL for (int i = 0; i < tile.scores.kSize; ++i) {
        if (is_padding[tile.scores.half(i)]) tile.scores[i] = -kInfinity, tile.gradients[i] = 0;
      }
      if (statistics.any_shift()) tile.shift_logits(factor, statistics);
      tile.make_weights(factor, statistics);
      tile.differentiate(patch, statistics, false);
      shared.weights.write(tile.scores.template packed<Element>(), first_row, first_query);
      shared.score_gradients.write(tile.gradients.template packed<Element>(), first_row,
                                   first_query);
      tile.add_rounded_sum(patch);
    }

    // The scale was left out of dS, and comes in between the two products.
    DEVICE void add_latent_gradient(PositionRange own_keys, int index, int panel) {
      Fragment<kPanel> sums;
      wgmma_fence();
      gemm<Element, kSparseTile>(sums, shared.score_gradients.rows(),
                                 shared.queries.tile.columns(panel), false);
      wgmma_commit();
      wgmma_wait<0>(sums);
      sums.scale(scale);
      if (panel < kValuePanels) {
        wgmma_fence(sums);
        gemm<Element, kSparseTile>(sums, shared.weights.rows(),
                                   shared.output_gradient.tile.columns(panel), true);
        wgmma_commit();
        wgmma_wait<0>(sums);
      }
      const auto& kv = arguments.kv;
      kv.scatter(kv.key_sums, kv.key.size, sums, own_keys, index, panel * kPanel);
    }
  };

  static DEVICE void run(const Arguments& arguments) {
    int batch = block_index();
    const int query = kSparseTile * arguments.query_tiles.divmod(batch);
    const int head = arguments.heads.divmod(batch);
    Block{arguments, batch, head, query}.run();
  }
};
