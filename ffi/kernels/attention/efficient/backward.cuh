// Attention backward on cp.async and mma.sync, in one pass, after FlashAttention-2.
//
// A block keeps a tile of keys and values and loops over the queries that see it, in every head of
// the group. Scores are computed transposed (keys x queries), so that the weights P and the score
// gradients dS feed dV += P dO and dK += dS Q from registers. dQ = dS K sums over all the block's
// keys, so dS also goes through shared memory.
//
// The warps form a grid. Each row of it has its own keys. Heads too wide for one warp's registers
// get several columns, which share out the queries of the scores, and then the features of dK and
// dV. P goes through shared memory too in that case.
#pragma once

#include "attention/efficient/query_gradient.cuh"
#include "attention/gradients/add_order.cuh"
#include "attention/gradients/backward_splits.cuh"
#include "attention/gradients/score_gradients.cuh"
#include "attention/kv_loader.cuh"
#include "attention/listed_keys.cuh"
#include "attention/schedule/schedule.cuh"
#include "common/warp_gemm.cuh"

template <class Config>
struct EfficientBackward {
  using Element = typename Config::Element;
  using Gemm = WarpGemm<Element, Config::exact, true>;
  static constexpr int kWarps = Config::key_warps * Config::feature_warps;
  static constexpr int kThreads = kWarp * kWarps, kResidentBlocks = Config::resident_blocks;
  using Copies = TileCopies<Element, Config::exact, kThreads>;
  static constexpr int kBlocks = Config::row_blocks;  // Of 16 keys, in each warp.
  static constexpr int kKeys = 16 * kBlocks * Config::key_warps, kQueries = Config::queries;
  static constexpr int kHead = Config::head_size, kValue = Config::value_size;
  static constexpr int kStages = Config::stages, kStatistics = Statistics::kFields * kQueries;

  static constexpr bool kWide = Config::feature_warps > 1;
  static constexpr int kScoreWarps = imin(Config::feature_warps, kQueries / 16);  // In a row.
  static constexpr int kOwnQueries = kQueries / kScoreWarps;
  static constexpr int kOwnHead = kHead / Config::feature_warps;
  static constexpr int kOwnValue = kValue / Config::feature_warps;

  // Where shared memory cannot hold all four operands, K and Q take turns with V and dO.
  static constexpr bool kOverlaid = Config::overlaid;
  static_assert(!kOverlaid || (kWide && kStages == 1));

  struct Arguments {
    Positions<Element> query, output_gradient;
    Either<Config::listed, ListedKeys<Element, Config::ordered>, KvLoader<Positions<Element>>> kv;
    Positions<Element> key_gradient, value_gradient;
    Problem<Config> problem;
    Schedule schedule;
    BackwardSplits splits;
    Global<float> statistics;
    QueryGradient<Element> query_gradient;
    AddProgress progress;
  };

  // What meets in one product of scores: K and Q, or V and dO.
  template <int WIDTH>
  struct Pair {
    PaddedTile<Element, kKeys, WIDTH> kept;
    PaddedTile<Element, kQueries, WIDTH> streamed[kStages];
  };
  struct Apart {
    Pair<kHead> heads;
    Pair<kValue> values;
  };
  union Overlaid {
    Pair<kHead> heads;
    Pair<kValue> values;
  };

  struct Storage {
    Either<kOverlaid, Overlaid, Apart> pairs;
    PaddedTile<Element, kKeys, kQueries> scores[kWide ? 2 : 1];  // dS, then P.
    float statistics[kStages][kStatistics];
    BiasBufferIf<Config, kOwnQueries, true> bias[kScoreWarps][kKeys / 16];
    Shared<int> ticket;
  };

  struct Block {
    const Arguments& arguments;
    const TileIndex index;
    const Problem<Config>& problem = arguments.problem;
    Storage& shared = shared_storage<Storage>();
    Pair<kHead>& heads = shared.pairs.heads;
    Pair<kValue>& values = shared.pairs.values;
    const int warp = warp_index();
    const int first_block = warp / Config::feature_warps * kBlocks;
    const int warp_column = kWide ? warp % Config::feature_warps : 0;
    const bool has_scores = kScoreWarps == Config::feature_warps || warp_column < kScoreWarps;
    const int batch = index.batch;
    const Share share = arguments.splits.share(index.head);
    const float scale = problem.scale.at(batch, 0);
    const bool sums_rows = problem.row_sums.are_needed(batch, share.key_head);
    TileIterator<Config, kQueries> steps{
        problem,
        problem.band.at(batch, 0).transposed(),
        batch,
        share.key_head,
        kKeys * problem.tile_of_rank(batch, share.key_head, index.rank, 0),
        kKeys,
        share.queries,
        arguments.splits.members};
    AddOrder<kWarps, false> order;
    Fragment<kOwnHead> key_gradient[kBlocks];
    Fragment<kOwnValue> value_gradient[kBlocks];
    InRegisters<Element, Config::exact, kBlocks, kOwnQueries> weights, score_gradients;
    Step step;
    int head, stage = 0;  // Of the current step.

    DEVICE void run() {
      if constexpr (Config::ordered) {
        order.start(arguments.progress, batch, index.head, index.rank);
      } else {
        steps.take_members_in_turn_in_a_window();
      }
      if constexpr (!kOverlaid) {
        load_keys(), load_values();
        load_next(0);
      }
      fetch_next_bias();
      UNROLL for (int m = 0; m < kBlocks; ++m) key_gradient[m].clear(), value_gradient[m].clear();
      if constexpr (!kOverlaid) Copies::receive(heads.kept, values.kept);

      NO_UNROLL do {
        head = next_head();
        step = steps.next();
        if constexpr (kOverlaid) {
          overlaid_step();
        } else {
          pipelined_step();
        }
      }
      while (more());
      epilogue();
    }

    DEVICE bool more() const { return !(step.flags & Step::kLast); }
    DEVICE int next_head() const { return share.first_head + steps.member; }

    DEVICE void pipelined_step() {
      // Also, no warp still reads the other stage, or the previous dS.
      Copies::hand_over(heads.streamed[stage], values.streamed[stage]);
      if (kStages == 2 && more()) load_next(stage ^ 1);
      if (has_scores) {
        Fragment<kOwnQueries> scores[kBlocks], gradients[kBlocks];
        multiply(scores, heads), multiply(gradients, values);
        differentiate(scores, gradients);
      }
      if constexpr (kWide) sync_block();  // Every warp's P and dS are in shared memory.
      add_value_gradient(), add_key_gradient();
      // Every warp's dS is in shared memory, and none still reads Q or dO.
      if constexpr (!kWide || kStages == 1) sync_block();
      if (kStages == 1 && more()) load_next(0);
      add_query_gradient();
      stage = (stage + 1) % kStages;
    }

    // Each load starts with a barrier, because it overwrites what the warps have been reading.
    DEVICE void overlaid_step() {
      Fragment<kOwnQueries> scores[kBlocks], gradients[kBlocks];
      sync_block();
      load_values(), load_queries(values, arguments.output_gradient, 0, head, step.column);
      load_statistics(0, head, step.column);
      commit_copies(), Copies::hand_over(values.kept, values.streamed[0]);
      if (has_scores) multiply(gradients, values);

      sync_block();
      load_keys(), load_queries(heads, arguments.query, 0, head, step.column);
      commit_copies(), Copies::hand_over(heads.kept, heads.streamed[0]);
      if (has_scores) multiply(scores, heads), differentiate(scores, gradients);
      sync_block();  // Every warp's P and dS are in shared memory.
      add_key_gradient(), add_query_gradient();

      sync_block();
      load_queries(values, arguments.output_gradient, 0, head, step.column);
      commit_copies(), Copies::hand_over(values.streamed[0]);
      add_value_gradient();
    }

    // Loads

    DEVICE PositionRange own_keys() const {
      return {batch, share.key_head, steps.row, steps.band.rows};
    }
    DEVICE void load_keys() {
      arguments.kv.load_keys(heads.kept, own_keys(), CopyByThreads<kThreads>{});
    }
    DEVICE void load_values() {
      arguments.kv.load_values(values.kept, own_keys(), CopyByThreads<kThreads>{});
    }

    template <int WIDTH>
    DEVICE void load_queries(Pair<WIDTH>& pair, const Positions<Element>& from, int into,
                             int of_head, int first) {
      CopyByThreads<kThreads>{}(pair.streamed[into], from,
                                {batch, of_head, first, steps.band.columns});
    }

    // Counts through (batch, head, tile of queries).
    DEVICE int query_tile(int of_head, int first) const {
      return (batch * problem.heads + of_head) * arguments.progress.query_tiles.value +
             first / kQueries;
    }

    DEVICE void load_statistics(int into, int of_head, int first) {
      const i64 start = i64(query_tile(of_head, first)) * kStatistics;
      UNROLL for (int i = 0; i < kStatistics; i += 4 * kThreads) {
        const int own = i + 4 * thread_index();
        if (own >= kStatistics) continue;
        copy_chunk(shared_address(shared.statistics + into) + 4 * own, arguments.statistics,
                   start + own);
      }
    }

    DEVICE void load_next(int into) {
      load_queries(heads, arguments.query, into, next_head(), steps.column());
      load_queries(values, arguments.output_gradient, into, next_head(), steps.column());
      load_statistics(into, next_head(), steps.column());
      commit_copies();
    }

    DEVICE void fetch_next_bias() {
      if constexpr (Config::has_bias) {
        if (!has_scores) return;
        UNROLL for (int m = 0; m < kBlocks; ++m) bias(m).template fetch<true>(
            patch(m, next_head(), steps.column()));
      }
    }

    DEVICE auto& bias(int block) { return shared.bias[warp_column][first_block + block]; }

    // Arithmetic

    DEVICE Patch<Config> patch(int block, int of_head, int column) const {
      return {problem,
              batch,
              of_head,
              steps.row,
              16 * (first_block + block),
              column + warp_column * kOwnQueries};
    }

    // S^T = K Q^T, or dP^T = V dO^T.
    template <int WIDTH>
    DEVICE void multiply(Fragment<kOwnQueries> (&product)[kBlocks], const Pair<WIDTH>& pair) {
      UNROLL for (int m = 0; m < kBlocks; ++m) product[m].clear();
      Gemm::template add<WIDTH>(product, along_rows(pair.kept, 16 * first_block),
                                along_rows(pair.streamed[stage], warp_column * kOwnQueries));
    }

    // P = exp(S - lse) and dS = P (dP - delta).
    DEVICE void differentiate(const Fragment<kOwnQueries> (&scores)[kBlocks],
                              const Fragment<kOwnQueries> (&gradients)[kBlocks]) {
      const int first_query = warp_column * kOwnQueries;
      const SharedStatistics<kOwnQueries> statistics(shared_address(shared.statistics + stage),
                                                     first_query);
      const bool shifts = statistics.any_shift();
      const bool masked = step.flags & (Step::kCrossesBand | Step::kCrossesArrays);
      UNROLL for (int m = 0; m < kBlocks; ++m) {
        ScoreGradients<Config, kOwnQueries> tile = {scores[m], gradients[m]};
        const Patch<Config> own = patch(m, head, step.column);
        const float factor = tile.make_logits(own, scale, bias(m).template arrived<1>());
        if (tile.kCanHide || masked || shifts) {
          apply_masks(tile.scores, own, step.flags, [&] { return steps.band; });
          if (shifts) tile.shift_logits(factor, statistics);
          if constexpr (tile.kCanOverflow && !tile.kCanHide)
            tile.forget_hidden_overflows(-kInfinity);
        }
        tile.make_weights(factor, statistics);
        if constexpr (tile.kCanOverflow && tile.kCanHide) tile.forget_hidden_overflows(0);
        tile.differentiate(own, statistics, sums_rows);

        shared.scores[0].template write<Config::exact>(tile.gradients, own.first_row, first_query);
        if constexpr (kWide) {
          shared.scores[1].template write<Config::exact>(tile.scores, own.first_row, first_query);
        } else {
          weights.set(m, tile.scores), score_gradients.set(m, tile.gradients);
        }
        if (sums_rows) tile.add_rounded_sum(own);
      }
      if (more()) fetch_next_bias();
    }

    // dV += P^T dO
    DEVICE void add_value_gradient() { accumulate(value_gradient, weights, 1, values); }

    // dK += dS^T Q
    DEVICE void add_key_gradient() { accumulate(key_gradient, score_gradients, 0, heads); }

    // The left operand is `held` in registers, or if wide it is one of `shared.scores`.
    template <int OWN, class Held, int WIDTH>
    DEVICE void accumulate(Fragment<OWN> (&sums)[kBlocks], const Held& held, int which,
                           const Pair<WIDTH>& pair) {
      const auto right = down_columns(pair.streamed[stage], warp_column * OWN);
      if constexpr (kWide) {
        Gemm::template add<kQueries>(sums, along_rows(shared.scores[which], 16 * first_block),
                                     right);
      } else {
        Gemm::template add<kQueries>(sums, held, right);
      }
    }

    // dQ += dS K, in pieces that the warps take in turn.
    DEVICE void add_query_gradient() {
      constexpr int kHeight = 16 * Config::piece_blocks, kWidth = Config::piece_width;
      constexpr int kAcross = kHead / kWidth, kPieces = kQueries / kHeight * kAcross;
      if (steps.band.rows == 0) return;  // The step exists only to give zeros for dK and dV.
      if constexpr (Config::ordered) {
        order.before_adding(arguments.progress, warp, query_tile(head, step.column));
      }
      NO_UNROLL for (int piece = warp; piece < kPieces; piece += kWarps) {
        const int query = piece / kAcross * kHeight, feature = piece % kAcross * kWidth;
        Fragment<kWidth> sums[Config::piece_blocks];
        UNROLL for (int m = 0; m < Config::piece_blocks; ++m) sums[m].clear();
        Gemm::template add<kKeys>(sums, down_columns(shared.scores[0], query),
                                  down_columns(heads.kept, feature));
        UNROLL for (int m = 0; m < Config::piece_blocks; ++m) {
          const PositionRange rows = {batch, head, step.column + query + 16 * m, problem.queries};
          arguments.query_gradient.template take<Config>(sums[m], rows, feature, problem.heads);
        }
      }
    }

    // The scale was left out of dS, and is applied once here.
    DEVICE void epilogue() {
      if constexpr (Config::ordered) order.finish(arguments.progress, warp);
      UNROLL for (int m = 0; m < kBlocks; ++m) {
        key_gradient[m].scale(scale);
        if constexpr (Config::has_dropout) value_gradient[m].scale(problem.dropout_gain);
        const PositionRange keys = {batch, index.head, steps.row + 16 * (first_block + m),
                                    problem.keys};
        auto store = [&](const auto& of_keys, const auto& of_values) {
          of_keys.store(key_gradient[m], keys, warp_column * kOwnHead);
          of_values.store(value_gradient[m], keys, warp_column * kOwnValue);
        };
        if constexpr (Config::listed) {
          const auto& kv = arguments.kv;
          const int own = kv.own_index(keys);
          kv.scatter(kv.key_sums, kv.key.size, key_gradient[m], keys, own, warp_column * kOwnHead);
          kv.scatter(kv.value_sums, kv.value.size, value_gradient[m], keys, own,
                     warp_column * kOwnValue);
        } else if (arguments.splits.key_gradients.array) {
          store(arguments.splits.key_gradients, arguments.splits.value_gradients);
        } else {
          store(arguments.key_gradient, arguments.value_gradient);
        }
      }
    }
  };

  static DEVICE void run(const Arguments& arguments) {
    int tile = block_index();
    if constexpr (Config::ordered) {
      auto& ticket = shared_storage<Storage>().ticket;
      if (thread_index() == 0) ticket.store(arguments.schedule.template first<true>());
      sync_block();
      tile = uniform(ticket.load());
    }
    Block{arguments, arguments.schedule.locate(tile, arguments.problem)}.run();
  }
};
