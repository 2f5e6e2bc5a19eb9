// Attention forward on cp.async and mma.sync, after FlashAttention-2. A Mode says which tile a
// block takes, and where its results go: see forward_modes.cuh.
//
// A block keeps a tile of queries and loops over the keys. Keys and values have one buffer each:
// the values load while the scores are computed, and the next keys while the output is. The small
// footprint leaves room for several blocks, which hide each other's waits.
//
// For few queries, a tile's rows hold several heads of each (see flash/decode.cuh), and the keys
// may be split over blocks. Values too wide for the registers are cut into slices, a block for
// each.
//
// In latent attention the values are the first features of the keys. The two buffers then hold
// keys in turn, and the slices go to the warps of one block, so that each key is read once.
#pragma once

#include "attention/efficient/forward_modes.cuh"
#include "attention/efficient/narrow_operands.cuh"
#include "attention/scores/dropout.cuh"
#include "attention/scores/mask.cuh"

template <class Config>
struct EfficientForward {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  using Gemm = WarpGemm<Element, Config::exact>;
  using Mode = Either<Config::paged, PagedTiles<Config>, ContiguousTiles<Config>>;
  static constexpr int kThreads = kWarp * Config::warps * Config::value_warps;
  static constexpr int kResidentBlocks = Config::resident_blocks;
  using Copies = TileCopies<Element, Config::exact, kThreads>;
  using CopyKv = CopyByThreads<kThreads, Config::whole_lines>;
  static constexpr int kBlocks = Config::row_blocks;  // Of 16 rows, in each warp.
  static constexpr int kKeys = Config::keys, kRows = 16 * kBlocks * Config::warps;
  static constexpr bool kLatent = Config::latent, kNarrow = sizeof(Stored) == 1;
  static constexpr bool kScalesTokens = Config::scales_keys || Config::scales_values;
  using KeyTile = PaddedTile<Stored, kKeys, Config::head_size>;

  struct Arguments {
    Positions<Element> query;
    typename Mode::Loader kv;
    Problem<Config> problem;
    Mode mode;
  };

  struct Storage {
    PaddedTile<Element, kRows, Config::head_size> queries;
    KeyTile keys[kLatent ? 2 : 1];
    If<!kLatent, PaddedTile<Stored, kKeys, Config::value_size>> values;
    BiasBufferIf<Config, kKeys, false> bias[kRows / 16];
    If<kScalesTokens, TokenScales<Config>> scales[2];  // They arrive with the keys, in turn.
  };

  // S = Q K^T
  static DEVICE void multiply_keys(Fragment<kKeys> (&scores)[kBlocks], const Storage& shared,
                                   int first_row, int stage) {
    UNROLL for (int m = 0; m < kBlocks; ++m) scores[m].clear();
    if constexpr (kNarrow) {
      Gemm::template add<Config::head_size>(
          scores,
          QueriesInFours<decltype(shared.queries)::kRowBytes>{shared.queries.address(first_row, 0)},
          NarrowKeys<Element, Stored, KeyTile::kRowBytes>{shared.keys[stage].address(0, 0)});
    } else {
      Gemm::template add<Config::head_size>(scores, along_rows(shared.queries, first_row),
                                            along_rows(shared.keys[stage]));
    }
  }

  template <class Tile>
  static DEVICE auto as_values(const Tile& tile, int feature) {
    if constexpr (kNarrow) {
      return NarrowValues<Element, Stored, Tile::kRowBytes>{tile.address(0, feature)};
    } else {
      return down_columns(tile, feature);
    }
  }

  static DEVICE void run(const Arguments& arguments) {
    if (!arguments.mode.has_tile()) return;
    Storage& shared = shared_storage<Storage>();
    const auto& problem = arguments.problem;
    const auto tile = arguments.mode.locate(problem);
    const int warp = warp_index(), first_block = warp / Config::value_warps * kBlocks;
    const int feature = (tile.slice + warp % Config::value_warps) * Config::value_size;
    const int batch = tile.batch, query = tile.query;
    const int head = tile.head_group * (Config::packs_heads ? problem.packed_heads.value : 1);
    const int key_head = head / problem.group;
    const float scale = problem.scale.at(batch, kNarrow ? head : 0);
    TileIterator<Config, kKeys> steps(problem, tile.band, batch, tile.head_group, query,
                                      tile.height, tile.split);
    steps.ignore_rows_from(tile.end);

    auto patch = [&](int block, int column) {
      return Patch<Config>{problem, batch, head, query, 16 * (first_block + block), column};
    };
    auto load_keys = [&](int first, int turn) {
      const PositionRange range = steps.keys(batch, key_head, first);
      arguments.kv.load_keys(shared.keys[kLatent ? turn : 0], range, CopyKv{});
      if constexpr (kScalesTokens) {
        shared.scales[turn].template load<kThreads>(arguments.mode.scales, arguments.kv, range,
                                                    problem.heads / problem.group);
      }
      commit_copies();
    };
    auto load_values = [&](int first) {
      if constexpr (!kLatent) {
        arguments.kv.load_values(shared.values, steps.keys(batch, key_head, first),
                                 CopyKv{feature});
        commit_copies();
      }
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
      return RowInArray{tile.query_start(arguments.query, row),
                        row.position < imin(query + tile.height, steps.band.rows)};
    });
    load_keys(steps.column(), 0);
    load_values(steps.column());
    fetch_bias(steps.column());
    Softmax<Config> softmax[kBlocks];
    Fragment<Config::value_size> output[kBlocks];
    float largest_scale[kBlocks];
    UNROLL for (int m = 0; m < kBlocks; ++m) {
      softmax[m].start(patch(m, 0), tile.split.index == 0);
      output[m].clear();
      largest_scale[m] = TokenScales<Config>::kFirstLargest;
    }
    Copies::receive(shared.queries);
    // One token that decodes beside prefills fills a small part of their tile.
    const bool has_rows = !Config::paged || patch(0, 0).row(0).position < tile.end;

    Step step;
    int next_turn = 0;
    NO_UNROLL do {
      step = steps.next();
      const bool more = !(step.flags & Step::kLast);
      const int turn = next_turn, stage = kLatent ? turn : 0;
      next_turn ^= 1;

      Copies::hand_over(shared.keys[stage]);  // Also, no warp still reads the previous values.
      if (!(step.flags & Step::kFirst)) load_values(step.column);
      if (kLatent && more) load_keys(steps.column(), next_turn);
      Fragment<kKeys> scores[kBlocks];
      if (has_rows) multiply_keys(scores, shared, 16 * first_block, stage);
      if constexpr (!kLatent) {
        Copies::hand_over(shared.values);  // Also, no warp still reads the keys.
        if (more) load_keys(steps.column(), next_turn);
      }
      if (!has_rows) continue;

      // P = exp(S - m)
      InRegisters<Element, Config::exact, kBlocks, kKeys> weights;
      UNROLL for (int m = 0; m < kBlocks; ++m) {
        const auto bias = shared.bias[first_block + m].template arrived<1>();
        if constexpr (kScalesTokens) shared.scales[turn].scale_scores(scores[m]);
        const float factor =
            problem.score_changes.apply(scores[m], patch(m, step.column), scale, bias);
        apply_masks(scores[m], patch(m, step.column), step.flags, [&] { return steps.band; });
        if (softmax[m].update_max(scores[m], factor, bias))
          output[m].scale_rows(softmax[m].rescale);
        softmax[m].to_exponents(scores[m], factor);
        softmax[m].exponentiate(scores[m]);
        drop_weights(scores[m], patch(m, step.column));
        if constexpr (kScalesTokens)
          shared.scales[turn].scale_weights(scores[m], output[m], largest_scale[m]);
        weights.set(m, scores[m]);
      }
      if (more) fetch_bias(steps.column());

      // O += P V
      if constexpr (kLatent) {
        Gemm::template add<kKeys>(output, weights, as_values(shared.keys[stage], feature));
      } else {
        Gemm::template add<kKeys>(output, weights, as_values(shared.values, 0));
      }
    }
    while (!(step.flags & Step::kLast));

    // Epilogue: O /= sum
    UNROLL for (int m = 0; m < kBlocks; ++m) {
      const auto result = softmax[m].finish(problem);
      softmax[m].report_max(result, patch(m, 0), tile.height);
      output[m].scale_rows(result.normaliser);
      if constexpr (kNarrow) {
        restore_feature_order(output[m]);
        output[m].scale(problem.value_scale.at(batch, head) * largest_scale[m]);
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        arguments.mode.store_row(output[m], half, result.log_sum_exp[half], patch(m, 0), tile,
                                 feature);
      }
    }
  }
};
