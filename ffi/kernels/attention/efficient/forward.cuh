// Attention forward on cp.async and mma.sync, after FlashAttention-2.
//
// A block keeps a tile of queries and loops over the keys. Keys and values have one buffer each:
// the values load while the scores are computed, and the next keys while the output is. The small
// footprint leaves room for several blocks, which hide each other's waits.
//
// For few queries, a tile's rows hold several heads of each (see flash/decode.cuh), and the keys
// may be split over blocks. Values too wide for the registers are cut into slices, a block for
// each.
#pragma once

#include "attention/dropout.cuh"
#include "attention/kv_loader.cuh"
#include "attention/mask.cuh"
#include "attention/schedule.cuh"
#include "attention/split_kv.cuh"
#include "common/warp_gemm.cuh"

template <class Config>
struct EfficientForward {
  using Element = typename Config::Element;
  using Gemm = WarpGemm<Element, Config::exact>;
  static constexpr int kThreads = kWarp * Config::warps, kResidentBlocks = Config::resident_blocks;
  using Copies = TileCopies<Element, Config::exact, kThreads>;
  static constexpr int kBlocks = Config::row_blocks;  // Of 16 rows, in each warp.
  static constexpr int kKeys = Config::keys, kRows = 16 * kBlocks * Config::warps;

  struct Arguments {
    Positions<Element> query;
    KvLoader<Positions<Element>> kv;
    Problem<Config> problem;
    Schedule schedule;
    SplitOutput<Element> split;
    LogSumExps log_sum_exps;
    FastDivmod slices;
    int tile_queries;
  };

  struct Storage {
    PaddedTile<Element, kRows, Config::head_size> queries;
    PaddedTile<Element, kKeys, Config::head_size> keys;
    PaddedTile<Element, kKeys, Config::value_size> values;
    BiasBufferIf<Config, kKeys, false> bias[kRows / 16];
  };

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    const auto& problem = arguments.problem;
    const int height = Config::packs_heads ? arguments.tile_queries : kRows;
    TileIndex index = arguments.schedule.locate(
        block_index(), problem, arguments.slices.value * arguments.split.splits.value);
    const int feature = arguments.slices.divmod(index.rank) * Config::value_size;
    const Split split = {arguments.split.splits.divmod(index.rank), arguments.split.splits.value};
    const int batch = index.batch, first_block = warp_index() * kBlocks;
    const int head = index.head * (Config::packs_heads ? problem.packed_heads.value : 1);
    const int query = height * problem.tile_of_rank(batch, index.head, index.rank,
                                                    ceil_div(problem.queries, height));
    const int key_head = head / problem.group;
    const float scale = problem.scale.at(batch, 0);
    TileIterator<Config, kKeys> steps(problem, problem.band.at(batch, 0), batch, index.head, query,
                                      height, split);
    steps.ignore_rows_from(problem.queries);

    auto patch = [&](int block, int column) {
      return Patch<Config>{problem, batch, head, query, 16 * (first_block + block), column};
    };
    auto load_keys = [&](int first) {
      arguments.kv.load_keys(shared.keys, {batch, key_head, first, steps.band.columns},
                             CopyByThreads<kThreads>{});
      commit_copies();
    };
    auto load_values = [&](int first) {
      arguments.kv.load_values(shared.values, {batch, key_head, first, steps.band.columns},
                               CopyByThreads<kThreads>{feature});
      commit_copies();
    };
    auto fetch_bias = [&](int column) {
      if constexpr (Config::has_bias) {
        UNROLL for (int m = 0; m < kBlocks; ++m) shared.bias[first_block + m].template fetch<true>(
            patch(m, column));
      }
    };

    // Prologue. All that the first step needs goes out at once: it may be the only one.
    shared.queries.template load<kThreads>(arguments.query.array, arguments.query.size, [&](int i) {
      const Row row = Patch<Config>{problem, batch, head, query, 0, 0}.row(i);
      return RowInArray{arguments.query.start(batch, row.head, row.position),
                        row.position < imin(query + height, steps.band.rows)};
    });
    load_keys(steps.column());
    load_values(steps.column());
    fetch_bias(steps.column());
    Softmax<Config> softmax[kBlocks];
    Fragment<Config::value_size> output[kBlocks];
    UNROLL for (int m = 0; m < kBlocks; ++m) {
      softmax[m].start(patch(m, 0), split.index == 0);
      output[m].clear();
    }
    Copies::receive(shared.queries);

    Step step;
    NO_UNROLL do {
      step = steps.next();
      const bool more = !(step.flags & Step::kLast);

      // S = Q K^T
      Copies::hand_over(shared.keys);  // Also, no warp still reads the previous values.
      if (!(step.flags & Step::kFirst)) load_values(step.column);
      Fragment<kKeys> scores[kBlocks];
      UNROLL for (int m = 0; m < kBlocks; ++m) scores[m].clear();
      Gemm::template add<Config::head_size>(scores, along_rows(shared.queries, 16 * first_block),
                                            along_rows(shared.keys));
      Copies::hand_over(shared.values);  // Also, no warp still reads the keys.
      if (more) load_keys(steps.column());

      // P = exp(S - m)
      InRegisters<Element, Config::exact, kBlocks, kKeys> weights;
      UNROLL for (int m = 0; m < kBlocks; ++m) {
        const auto bias = shared.bias[first_block + m].template arrived<1>();
        const float factor =
            problem.score_changes.apply(scores[m], patch(m, step.column), scale, bias);
        apply_masks(scores[m], patch(m, step.column), step.flags, [&] { return steps.band; });
        if (softmax[m].update_max(scores[m], factor, bias))
          output[m].scale_rows(softmax[m].rescale);
        softmax[m].exponentiate(scores[m], factor);
        drop_weights(scores[m], patch(m, step.column));
        weights.set(m, scores[m]);
      }
      if (more) fetch_bias(steps.column());

      // O += P V
      Gemm::template add<kKeys>(output, weights, down_columns(shared.values));
    }
    while (!(step.flags & Step::kLast));

    // Epilogue: O /= sum
    UNROLL for (int m = 0; m < kBlocks; ++m) {
      const auto result = softmax[m].finish(problem);
      output[m].scale_rows(result.normaliser);
      UNROLL for (int half = 0; half < 2; ++half) {
        const bool present = patch(m, 0).own_row(half).position < query + steps.height;
        arguments.split.store_row(output[m], half, result.log_sum_exp[half], patch(m, 0), present,
                                  split.index, feature, arguments.log_sum_exps);
      }
    }
  }
};
