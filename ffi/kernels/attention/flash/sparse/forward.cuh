// The forward of sparse attention on latents, for Hopper. See latents.cuh.
//
// Shared memory has room for the queries and two tiles of keys, which take turns. In each step:
//
//   warpgroup 0   gathers the next keys                   O[right] += P V[right]
//   warpgroup 1   S = Q K^T, and stores P = softmax(S)    O[left]  += P V[left]
//
// The gather takes about as long as the whole step, so overlapping the products would gain little.
#pragma once

#include "attention/flash/sparse/latents.cuh"
#include "attention/schedule/split_kv.cuh"
#include "attention/scores/mask.cuh"

template <class Config>
struct SparseForward {
  using Element = typename Config::Element;
  static constexpr int kThreads = 2 * kWarpgroup;
  static constexpr int kHeadPanels = ceil_div(Config::head_size, kPanel);
  static constexpr int kOwnPanels = ceil_div(Config::value_size, 2 * kPanel);

  struct Arguments {
    Positions<Element> query;
    ListedKeys<Element> kv;
    Problem<Config> problem;
    SplitOutput<Element> split;
    LogSumExps log_sum_exps;
    FastDivmod head_tiles;
  };

  struct Storage {
    CopiedTile<Element, kHeadPanels> queries;
    CopiedTile<Element, imax(kHeadPanels, 2 * kOwnPanels)> keys[2];
    Tile<kSparseTile, kSparseTile> weights;
    // For each quad's two rows: what a step multiplies the output by, and then what the end does.
    Shared<RowFactors> rescales[kWarpgroup / 4], normalisers[kWarpgroup / 4];
  };

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    const auto& problem = arguments.problem;
    int batch = block_index();
    const int head_tile = arguments.head_tiles.divmod(batch);
    const Split split = {arguments.split.splits.divmod(batch), arguments.split.splits.value};
    const int head = head_tile * problem.packed_heads.value, key_head = head / problem.group;
    const int warp = warp_index(), quad = thread_index() % kWarpgroup / 4;
    const bool has_scores = warp >= 4;
    const int first_panel = has_scores ? 0 : kOwnPanels;
    const float scale = problem.scale.at(batch, 0);
    auto patch = [&](int column) {
      return Patch<Config>{problem, batch, head, 0, warp % 4 * 16, column};
    };

    arguments.kv.template prefetch<kThreads>(batch, key_head);
    shared.queries.template load<kThreads>(arguments.query.array, arguments.query.size, [&](int i) {
      return RowInArray{arguments.query.start(batch, head + i, 0), i < problem.packed_heads.value};
    });
    TileIterator<Config, kSparseTile> steps(problem, problem.band.at(batch, 0), batch, head_tile, 0,
                                            1, split);
    auto gather = [&](int stage) {
      arguments.kv.load_keys(shared.keys[stage], steps.keys(batch, key_head, steps.column()),
                             CopyByThreads<kWarpgroup>{});
    };
    if (!has_scores) gather(0);
    Softmax<Config> softmax;
    softmax.start(patch(0), split.index == 0);
    Fragment<kOwnPanels * kPanel> output;
    output.clear();

    Step step;
    int stage = 0;
    NO_UNROLL do {
      step = steps.next();
      const auto& keys = shared.keys[stage].tile;
      stage ^= 1;
      commit_copies(), wait_copies<0>();
      publish_to_block();  // Also, no warp still reads the other keys, or the last weights.
      if (has_scores) {
        Fragment<kSparseTile> scores;
        wgmma_fence();
        gemm<Element, Config::head_size>(scores, shared.queries.tile.rows(), keys.rows(), false);
        wgmma_commit();
        wgmma_wait<0>(scores);
        const float factor =
            problem.score_changes.apply(scores, patch(step.column), scale, Nothing{});
        apply_masks(scores, patch(step.column), step.flags, [&] { return steps.band; });
        softmax.update_max(scores, factor, Nothing{});
        softmax.to_exponents(scores, factor);
        softmax.exponentiate(scores);
        shared.weights.write(scores.template packed<Element>(), warp % 4 * 16, 0);
        if (lane_index() % 4 == 0)
          shared.rescales[quad].store({softmax.rescale[0], softmax.rescale[1]});
        fence_async();
      } else if (!(step.flags & Step::kLast)) {
        gather(stage);
      }
      sync_block();

      const RowFactors rescale = shared.rescales[quad].load();
      if (ballot(rescale.at[0] != 1 || rescale.at[1] != 1)) output.scale_rows(rescale.at);
      wgmma_fence(output);
      gemm<Element, kSparseTile>(output, shared.weights.rows(), keys.columns(first_panel), true);
      wgmma_commit();
      wgmma_wait<0>(output);
    }
    while (!(step.flags & Step::kLast));

    // O /= sum. Only the warpgroup with the first features stores the log-sum-exps.
    const auto result = softmax.finish(problem);
    if (has_scores && lane_index() % 4 == 0)
      shared.normalisers[quad].store({result.normaliser[0], result.normaliser[1]});
    sync_block();
    output.scale_rows(shared.normalisers[quad].load().at);
    UNROLL for (int half = 0; half < 2; ++half) {
      const bool present = patch(0).own_row(half).position == 0;
      arguments.split.store_row(output, half, result.log_sum_exp[half], patch(0), present,
                                split.index, first_panel * kPanel, arguments.log_sum_exps);
    }
  }
};
