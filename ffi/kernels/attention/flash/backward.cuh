// Attention backward for Hopper, after FlashAttention-3.
//
// A block keeps a tile of keys and values and loops over the queries that see it, in every head of
// the group. Scores are computed transposed (keys x queries), so that the weights P and the score
// gradients dS feed dV += P dO and dK += dS Q from registers. dQ = dS K sums over all the block's
// keys, so dS also goes through shared memory, and the result is added to a float32 buffer.
#pragma once

#include "attention/flash/backward_producer.cuh"
#include "common/gemm.cuh"
#include "common/warp_specialisation.cuh"

template <class Config>
struct FlashBackward {
  using Element = typename Config::Element;
  using Arguments = BackwardArguments<Config>;
  using Storage = BackwardStorage<Config>;
  using Layout = typename Storage::Layout;
  // The fewest that setmaxnreg allows. It leaves 240 to each consumer, for dK and dV.
  static constexpr int kProducerRegisters = 24;
  using Block = WarpSpecialisation<2, kProducerRegisters>;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kQueries = Config::queries, kKeys = Config::keys;
  static constexpr bool kWide = Storage::kWide, kThreePieces = Layout::kPieces == 3;

  // A warpgroup's share of the queries in a score tile, and of the features of dK and dV.
  static constexpr int kOwnQueries = Storage::kOwnQueries;
  static constexpr int kOwnHead = kWide ? Storage::kHeadTile / 2 : Config::head_size;
  static constexpr int kOwnValue = kWide ? Storage::kValueTile / 2 : Config::value_size;

  struct Consumer {
    const Arguments& arguments;
    Storage& shared;
    const int warp;
    const int warpgroup = warp / 4;
    const int first_key = kWide ? 0 : 64 * warpgroup;
    const int warp_key = first_key + 16 * (warp % 4);
    const int first_query = kWide ? kOwnQueries * warpgroup : 0;
    PipelineState<1> key_state;
    PipelineState<Config::stages> query_state;
    PipelineState<Storage::kScoreStages> score_state;
    AddOrder<Block::kConsumerWarps, true> order;
    int scratch_tile;  // Of the newest step.
    PackedFragment<kOwnQueries> weights, score_gradients;
    Fragment<kOwnHead> key_gradient;
    Fragment<kOwnValue> value_gradient;
    typename Layout::Piece query_gradient;
    PieceInRegisters<Layout> late;  // If wide, the piece that the next step adds.
    RowSumsByProduct<Config> row_sums;
    bool sums_rows;  // For this tile of keys.

    DEVICE void run() {
      while (true) {
        shared.key_pipeline.consumer_wait(key_state);
        const Work work = shared.work.load();
        if (uniform(work.row) == Work::kNone) break;
        if constexpr (Config::ordered) {
          order.start(arguments.progress, work.batch, work.head, work.row / kKeys);
        }
        key_gradient.clear();
        value_gradient.clear();
        sums_rows = Config::row_sums > 0 && uniform(shared.sums_rows.load());
        if constexpr (kWide) {
          late.aim(arguments.sums, {});
          while (!wide_step()) continue;
          late.template add<0, 8>();
        } else if (row_sums.kIsUsed && sums_rows) {
          narrow_steps<RowSumsByProduct<Config>::kIsUsed>();
        } else {
          narrow_steps<false>();
        }
        epilogue();
      }
      wait_warp_stores<0>();  // Shared memory must outlive the TMA stores that read it.
    }

    // With BY_PRODUCT, the product for dQ also gives the row sums. That is a loop of its own, so
    // that keys with no offset do not pay for its registers.
    template <bool BY_PRODUCT>
    DEVICE void narrow_steps() {
      bool last = narrow_step<false, BY_PRODUCT>();
      while (!last) last = narrow_step<true, BY_PRODUCT>();
      add_third_piece(scratch_tile);
      multiply_query_gradient<BY_PRODUCT>(query_gradient, score_state.previous(), warpgroup);
      wgmma_wait<0>(query_gradient);
      shared.score_pipeline.consumer_release(score_state.previous());
      if constexpr (BY_PRODUCT) add_row_sums(scratch_tile);
    }

    // Each kind of step returns whether it was the last of its key tile.

    // dQ needs both warpgroups' dS. It lags by a step, so that they need not wait for each other.
    template <bool HAS_PREVIOUS, bool BY_PRODUCT>
    DEVICE bool narrow_step() {
      const int stage = query_state.stage(), previous_tile = scratch_tile;
      const bool last = differentiate_scores();
      // Shares dS, once both warpgroups have finished dQ from this stage.
      shared.score_pipeline.producer_acquire(score_state);
      shared.scores[score_state.stage()].write_transposed(score_gradients, 0, warp_key);
      shared.score_pipeline.producer_commit(score_state);

      if constexpr (HAS_PREVIOUS)
        multiply_query_gradient<BY_PRODUCT>(query_gradient, score_state.previous(), warpgroup);
      // dV += P^T dO and dK += dS^T Q. The previous step's dQ leaves while they run.
      wgmma_fence(weights, score_gradients, key_gradient, value_gradient);
      gemm<Element>(value_gradient, weights, shared.output_gradients[stage].columns(), true);
      gemm<Element>(key_gradient, score_gradients, shared.queries[stage].columns(), true);
      wgmma_commit();
      if constexpr (HAS_PREVIOUS) {
        wgmma_wait<1>(query_gradient);
        if constexpr (!kThreePieces) shared.score_pipeline.consumer_release(score_state.previous());
        add_query_gradient(previous_tile, warpgroup);
        if constexpr (BY_PRODUCT) add_row_sums(previous_tile);
        add_third_piece(previous_tile);
        if constexpr (kThreePieces) shared.score_pipeline.consumer_release(score_state.previous());
      }
      end_step();
      return last;
    }

    // A head of 192 gives dQ three pieces for two warpgroups, which take the third in turns.
    DEVICE void add_third_piece(int tile) {
      if (!kThreePieces || uniform(tile) % 2 != warpgroup) return;
      multiply_query_gradient(query_gradient, score_state.previous(), 2);
      wgmma_wait<0>(query_gradient);
      add_query_gradient(tile, 2);
    }

    // Each warpgroup computes half of the queries' scores and half of the features' gradients, so
    // both P and dS go through shared memory.
    //
    // There is no room to stage dQ, and a warp stalls while its additions leave the multiprocessor.
    // So they are spread over the products, and half of them wait for the next step's scores.
    DEVICE bool wide_step() {
      const int stage = query_state.stage();
      const bool last = differentiate_scores();
      auto &all_score_gradients = shared.scores[0], &all_weights = shared.scores[1];
      shared.score_pipeline.producer_acquire(score_state);
      all_score_gradients.write_transposed(score_gradients, first_query, warp_key);
      all_weights.write_transposed(weights, first_query, warp_key);
      shared.score_pipeline.producer_commit(score_state);

      // With three pieces, the second warpgroup's last one is padding and is thrown away.
      constexpr bool kHasTwo = Layout::kPieces > 2;
      PieceInRegisters<Layout> early;
      typename Layout::Piece last_piece;
      if constexpr (kHasTwo) multiply_query_gradient(early.sums, score_state, warpgroup);
      multiply_query_gradient(last_piece, score_state, warpgroup + 2 * kHasTwo);
      if constexpr (Config::ordered) order.before_adding(arguments.progress, warp, scratch_tile);
      early.aim(arguments.sums, locate(scratch_tile, warpgroup));
      late.aim(arguments.sums, locate(scratch_tile, warpgroup + 2 * kHasTwo));

      wgmma_fence(key_gradient, value_gradient);
      gemm<Element, kQueries>(
          value_gradient, all_weights.columns(),
          shared.output_gradients[stage].columns(warpgroup * kOwnValue / kPanel), true);
      wgmma_commit();
      if constexpr (kHasTwo) wgmma_wait<2>(early.sums), early.template add<0, 8>();
      wgmma_fence();
      gemm<Element, kQueries>(key_gradient, all_score_gradients.columns(),
                              shared.queries[stage].columns(warpgroup * kOwnHead / kPanel), true);
      wgmma_commit();
      wgmma_wait<0>(last_piece);
      // In the next step, ptxas would take a product's own registers to be still in flight.
      UNROLL for (int i = 0; i < late.sums.kSize; ++i) late.sums[i] = last_piece[i] + 0.0f;
      end_step();
      shared.score_pipeline.consumer_release(score_state.previous());
      return last;
    }

    // P = exp(S - lse) and dS = P (dP - delta), from S^T = K Q^T and dP^T = V dO^T.
    DEVICE bool differentiate_scores() {
      const int stage = query_state.stage();
      ScoreGradients<Config, kOwnQueries> tile;
      // Made anew, or the compiler would keep every descriptor of the keys in registers.
      const int own_keys = uniform(first_key);
      if constexpr (kWide) late.template add<0, 2>();
      shared.query_pipeline.consumer_wait(query_state);
      wgmma_fence();
      gemm<Element, Config::head_size>(tile.scores, shared.keys.rows(own_keys),
                                       shared.queries[stage].rows(first_query), false);
      wgmma_commit();
      if constexpr (kWide) late.template add<2, 5>(), wgmma_fence();
      gemm<Element, Config::value_size>(tile.gradients, shared.values.rows(own_keys),
                                        shared.output_gradients[stage].rows(first_query), false);
      wgmma_commit();
      if constexpr (kWide) late.template add<5, 8>();

      const int flags = uniform(shared.steps[stage].load().flags);
      scratch_tile = shared.visits[stage].load().scratch_tile;
      if constexpr (Config::has_bias) {
        if (flags & Step::kFirst) shared.bias[warp].fetch(patch());
      }
      const SharedStatistics<kOwnQueries> statistics(shared_address(shared.statistics + stage),
                                                     first_query);
      const bool shifts = statistics.any_shift();
      const float scale = shared.work.load().scale;

      // S becomes P while dP is still running.
      wgmma_wait<1>(tile.scores);
      const float factor =
          tile.make_logits(patch(), scale, shared.bias[warp].template arrived<0>());
      if constexpr (Config::has_bias) {
        const Visit visit = shared.visits[stage].load();
        if (!(flags & Step::kLast)) {
          shared.bias[warp].fetch(patch().moved(visit.next_head, visit.next_column + first_query));
        }
      }
      if (shifts || flags & (Step::kCrossesBand | Step::kCrossesArrays)) {
        apply_masks(tile.scores, patch(), flags, [&] { return shared.band.load(); });
        if (shifts) tile.shift_logits(factor, statistics);
        // A branch of its own after the exponentials would cost every step 2%.
        if constexpr (tile.kCanOverflow && !tile.kCanHide) {
          tile.scores.pin();
          wgmma_wait<0>(tile.gradients);
          tile.forget_hidden_overflows(-kInfinity);
        }
      }
      tile.make_weights(factor, statistics);

      tile.scores.pin();
      wgmma_wait<0>(tile.gradients);
      if constexpr (tile.kCanOverflow && tile.kCanHide) tile.forget_hidden_overflows(0);
      tile.differentiate(patch(), statistics, sums_rows);
      weights = tile.scores.template packed<Element>();
      score_gradients = tile.gradients.template packed<Element>();
      if (!row_sums.kIsUsed && sums_rows) tile.add_rounded_sum(patch());
      return flags & Step::kLast;
    }

    // Read anew at each use, because registers are scarcer than loads.
    DEVICE Patch<Config> patch() const {
      const int stage = query_state.stage();
      const Work work = shared.work.load();
      const int head = shared.visits[stage].load().head, column = shared.steps[stage].load().column;
      return {arguments.problem, work.batch, head, work.row, warp_key, column + first_query};
    }

    // Issues dQ^T = K^T dS^T for one piece of the features.
    template <bool BY_PRODUCT = false>
    DEVICE void multiply_query_gradient(typename Layout::Piece& sums,
                                        PipelineState<Storage::kScoreStages> state, int piece) {
      shared.score_pipeline.consumer_wait(state);
      wgmma_fence();
      gemm<Element, kKeys>(sums, shared.keys.columns(Layout::panel(piece)),
                           shared.scores[state.stage()].rows(Layout::first_query(piece)), false);
      if constexpr (BY_PRODUCT)
        row_sums.multiply(shared.scores[state.stage()], shared.ones, warpgroup);
      wgmma_commit();
    }

    // This warp's part of a piece, in the float32 sums.
    DEVICE typename Layout::Run locate(int tile, int piece) const {
      const int rank = arguments.progress.query_tiles.divmod(tile);
      return Layout::run(arguments.sums, tile, rank, piece, warp % 4);
    }

    // Adds a piece to the sums in global memory, by a TMA reduction from staging.
    DEVICE void add_query_gradient(int tile, int piece) {
      if constexpr (Config::ordered) order.before_adding(arguments.progress, warp, tile);
      const u32 staging = shared_address(shared.staging + warp);
      wait_warp_stores<0>();
      UNROLL for (int i = 0; i < query_gradient.kSize; i += 4) {
        store_shared(staging + 4 * Layout::thread_offset(i), Layout::four(query_gradient, i));
      }
      store_from_warp([&] {
        const auto run = locate(tile, piece);
        const int bytes = 4 * QuerySums::kBlock * run.blocks;
        if (bytes > 0) bulk_add(arguments.sums.array, run.start, staging, bytes);
      });
    }

    DEVICE void add_row_sums(int tile) {
      const int rank = arguments.progress.query_tiles.divmod(tile);
      row_sums.add(arguments.problem, tile, rank * kQueries, warp);
    }

    DEVICE void end_step() {
      wgmma_wait<0>(key_gradient, value_gradient);
      // Publishing the scores has fenced the loads of the statistics.
      shared.query_pipeline.consumer_release(query_state);
      query_state.advance();
      score_state.advance();
    }

    // Scales dK and dV, and stores them. The keys are released first, so the next ones load
    // meanwhile.
    DEVICE void epilogue() {
      const Work work = shared.work.load();
      shared.key_pipeline.consumer_release(key_state);
      key_state.advance();
      if constexpr (!kWide) add_query_gradient(scratch_tile, warpgroup);
      if constexpr (Config::ordered) order.finish(arguments.progress, warp);

      key_gradient.scale(work.scale);
      if constexpr (Config::has_dropout) value_gradient.scale(arguments.problem.dropout_gain);
      wait_warp_stores<0>();
      int next_panel = 0;
      auto send = [&](const auto& gradient, const TensorMap& map, const Positions<float>& shares) {
        const int first = kWide ? warpgroup * 2 * gradient.kSize : 0, key = work.row + warp_key;
        if constexpr (Config::split) {
          shares.store(gradient, {work.batch, work.head, key, arguments.problem.keys}, first);
        } else {
          shared.staging[warp].panels.template send<Element>(
              gradient, next_panel, [&](u32 from, int column) {
                tma_store(map, from, first + column, work.head, key, work.batch);
              });
        }
      };
      send(value_gradient, arguments.value_gradient, arguments.splits.value_gradients);
      send(key_gradient, arguments.key_gradient, arguments.splits.key_gradients);
    }
  };

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) {
      shared.key_pipeline.initialise(1, Block::kConsumerWarps);
      shared.query_pipeline.initialise(1, Block::kConsumerWarps);
      shared.score_pipeline.initialise(Block::kConsumerWarps, Block::kConsumerWarps);
    }
    shared.ones.fill();
    sync_block();  // Nobody may use a pipeline before its barriers are initialised.
    Block::run(
        [&] {
          if (elect()) BackwardProducer<Config>{arguments, shared}.run();
        },
        [&](int warp) { Consumer{arguments, shared, warp}.run(); });
  }
};
