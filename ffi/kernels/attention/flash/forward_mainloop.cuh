// The mainloop of the attention forward for Hopper, after FlashAttention-3. A Mode says which rows
// make up a tile and how they are stored: see forward.cuh, decode.cuh and paged.cuh. The products
// are in 16 bits or in 8: see forward_products.cuh.
//
// A block keeps a tile of queries, 64 to a consumer warpgroup, and loops over the visible tiles of
// keys. Each step issues S = Q K^T for one tile and O += P V for the one before, and computes the
// softmax while the second GEMM runs. For a query tile A with three tiles of keys, then a tile B:
//
//   step      first   middle  middle  bridge  middle  ...  drain
//   Q K^T     A0      A1      A2      B0      B1
//   P V               A0      A1      A2      B0           B last
//   epilogue                          A                    B
//
// A bridge needs both query tiles in shared memory. With room for one, each tile ends in a drain
// and the next opens with a first step.
//
// In 8 bits the softmax takes longer than both GEMMs. So a warpgroup runs the three in order, which
// frees the registers for one more warpgroup to fill the pauses. There the warpgroups take turns at
// the exponentials. Left alone they fall into step, and all wait for the same unit at once.
#pragma once

#include "attention/flash/forward_producer.cuh"
#include "attention/scores/dropout.cuh"
#include "attention/scores/mask.cuh"
#include "common/staging.cuh"
#include "common/warp_specialisation.cuh"

template <class Config, class Mode>
struct ForwardMainloop {
  using Arguments = ForwardArguments<Config, Mode>;
  using Storage = ForwardStorage<Config>;
  using RowSoftmax = Softmax<Config>;
  using Result = typename RowSoftmax::Result;
  static constexpr int kWarpgroups = Config::warpgroups, kKeys = Config::keys;
  static constexpr int kValue = Config::value_size;
  static constexpr int kStages = Config::stages, kQueryStages = Config::query_stages;
  using Block = WarpSpecialisation<kWarpgroups, producer_registers(kWarpgroups)>;
  static constexpr int kThreads = Block::kThreads;
  // Two warpgroups whose steps run on across tiles fall into turns by themselves, unless the warps
  // that load small pages keep disturbing them.
  static constexpr bool kPingPong =
      Config::quantised || kWarpgroups > 2 || kQueryStages == 1 || Storage::kSharesLoads;

  static_assert(!Config::quantised || !Storage::kStagesBias);

  struct Consumer {
    const Arguments& arguments;
    Storage& shared;
    const int warp;
    PingPong<kPingPong ? kWarpgroups : 1> ping_pong{warp / 4};
    PipelineState<kQueryStages> query_state;
    PipelineState<kStages> key_state;
    bool storing = false;  // The previous tile's output still occupies its stage.
    Work work;
    RowSoftmax softmax;
    Fragment<kKeys> scores;
    ForwardProducts<Config> products;
    Fragment<kValue> output;

    DEVICE void run_in_order() {
      output.clear();
      while (next_tile()) {
        products.start_rows(arguments.kv, patch_of(work),
                            shared.first_tokens[query_state.stage()].load());
        start_softmax();
        NO_UNROLL for (bool first = true, last = false; !last; first = false) {
          const Step step = multiply_keys(first);
          release_stored_tile();
          // Reading it again for each step frees its registers.
          work = shared.work[query_state.stage()].load();
          wgmma_wait<0>(scores);
          softmax_step(step);
          ping_pong.pass_turn();
          products.add_values(output, softmax.rescale, scores, shared.values[key_state.stage()],
                              [&] { shared.key_pipeline.consumer_release_after_loads(key_state); });
          shared.value_pipeline.consumer_release(key_state);
          key_state.advance();
          last = step.flags & Step::kLast;
        }
        query_state.advance();
        epilogue(softmax.finish(arguments.problem));
        if constexpr (kQueryStages == 1) release_stored_tile();
      }
      release_stored_tile();
      ping_pong.finish();
    }

    DEVICE void run_overlapped() {
      output.clear();
      next_tile();
      bool last = first_step();
      while (true) {
        while (!last) last = middle_step();
        release_stored_tile();
        query_state.advance();
        if constexpr (kQueryStages == 1) {
          drain();
          if (!next_tile()) break;
          last = first_step();
        } else {
          if (!next_tile()) break;
          last = bridge_step();
        }
      }
      if constexpr (kQueryStages > 1) drain();
      ping_pong.finish();
    }

    // Waits for the next tile of queries. False if the producer says that none is left.
    DEVICE bool next_tile() {
      shared.query_pipeline.consumer_wait(query_state);
      const Work next = shared.work[query_state.stage()].load();
      work = {next.batch, next.head, uniform(next.row), uniform(next.scale)};
      return work.row != Work::kNone;
    }

    DEVICE Patch<Config> patch_of(const Work& tile, int column = 0) const {
      return {arguments.problem, tile.batch, tile.head, tile.row, 16 * warp, column};
    }

    // Sinks count once.
    DEVICE void start_softmax() {
      softmax.start(patch_of(work), Mode::counts_sinks(part_in(query_state.stage())));
    }

    DEVICE int part_in(int stage) const { return Mode::kHasParts ? shared.parts[stage].load() : 0; }

    // Each kind of step returns whether it was the last of its query tile.

    DEVICE bool first_step() {
      const Step step = multiply_keys(true);
      ping_pong.pass_turn();
      start_softmax();
      wgmma_wait<0>(scores);
      softmax_step(step);
      return end_step(step);
    }

    DEVICE bool middle_step() {
      const Step step = multiply_keys(false);
      multiply_values();
      ping_pong.pass_turn();
      release_stored_tile();
      wgmma_wait<1>(scores);
      const bool rescaled = softmax_step(step);
      finish_values();
      if (rescaled) output.scale_rows(softmax.rescale);
      return end_step(step);
    }

    // The first keys of one query tile, and the last values of the one before.
    DEVICE bool bridge_step() {
      const Step step = multiply_keys(true);
      multiply_values();
      ping_pong.pass_turn();
      const Result result = softmax.finish(arguments.problem);
      start_softmax();
      wgmma_wait<1>(scores);
      softmax_step(step);
      finish_values();
      epilogue(result);
      return end_step(step);
    }

    DEVICE void drain() {
      multiply_values();
      const Result result = softmax.finish(arguments.problem);
      finish_values();
      epilogue(result);
      release_stored_tile();
    }

    // Issues S = Q K^T. In 16 bits that opens this warpgroup's turn.
    DEVICE Step multiply_keys(bool is_first) {
      shared.key_pipeline.consumer_wait(key_state);
      const Step step = shared.steps[key_state.stage()].load();
      if constexpr (Storage::kFetchesBias) {
        if (is_first) shared.bias[warp].fetch(patch_of(work, step.column));
      }
      if constexpr (!Config::quantised) ping_pong.wait_turn();
      wgmma_fence();
      products.multiply_keys(scores, shared.rows[query_state.stage()].queries.rows(warp / 4 * 64),
                             shared.keys[key_state.stage()]);
      wgmma_commit();
      return {step.column, uniform(step.flags)};
    }

    // Issues O += P V, with the weights of the step before.
    DEVICE void multiply_values() {
      const auto state = key_state.previous();
      shared.value_pipeline.consumer_wait(state);
      products.multiply_values(output, shared.values[state.stage()]);
    }

    // Waits for P V, after which the producer may overwrite those values.
    DEVICE void finish_values() {
      scores.pin();
      if constexpr (Storage::kStagesBias)
        shared.value_pipeline.hold_back_wgmma_wait(key_state.previous());
      wgmma_wait<0>(output);
      shared.value_pipeline.consumer_release(key_state.previous());
    }

    DEVICE auto arrived_bias() const {
      if constexpr (Storage::kStagesBias) {
        return bias_in_tile<typename Config::Bias>(shared.bias_tiles[key_state.stage()], 16 * warp);
      } else {
        return shared.bias[warp].template arrived<0>();
      }
    }

    // S becomes P. 16-bit keys are released as soon as nothing more is read from their stage.
    // Returns whether O must be rescaled.
    DEVICE bool softmax_step(Step step) {
      const int next_column =
          Storage::kFetchesBias ? shared.next_columns[key_state.stage()].load() : 0;
      if constexpr (Config::quantised) {
        products.dequantise(scores, shared_address(&shared.key_scales[key_state.stage()]));
      } else if constexpr (!Storage::kStagesBias) {
        shared.key_pipeline.consumer_release(key_state);
      }
      const auto patch = patch_of(work, step.column);
      const auto bias = arrived_bias();
      const auto factor = change_scores(patch, bias);
      apply_masks(scores, patch, step.flags,
                  [&] { return shared.band[query_state.stage()].load(); });
      const bool rescaled = softmax.update_max(scores, factor, bias);
      if constexpr (Storage::kStagesBias)
        shared.key_pipeline.consumer_release_after_loads(key_state);
      if constexpr (Storage::kFetchesBias) {
        if (!(step.flags & Step::kLast)) shared.bias[warp].fetch(patch_of(work, next_column));
      }
      softmax.to_exponents(scores, factor);
      if constexpr (Config::quantised) {
        // A turn holds the exponentials alone. ptxas moves arithmetic across a named barrier, but
        // not across a pipeline's wait, even one for a stage that is in hand.
        scores.pin();
        shared.key_pipeline.consumer_wait(key_state);
        ping_pong.wait_turn();
        shared.value_pipeline.consumer_wait(key_state);
        scores.pin();
      }
      softmax.exponentiate(scores);
      drop_weights(scores, patch);
      return rescaled;
    }

    // Returns the factor that makes logits of the changed scores. It takes in the scales of 8-bit
    // queries for free, unless the change needs whole scores.
    template <class Bias>
    DEVICE auto change_scores(const Patch<Config>& patch, const Bias& bias) {
      constexpr bool kIsLinear = !ScoreChanges<Config>::kGivesLogits && !Config::has_soft_cap;
      if constexpr (Config::quantised && !kIsLinear) scores.scale_rows(products.query_scales);
      const float factor = arguments.problem.score_changes.apply(scores, patch, work.scale, bias);
      if constexpr (Config::quantised && kIsLinear) {
        return RowFactors{factor * products.query_scales[0], factor * products.query_scales[1]};
      } else {
        return factor;
      }
    }

    DEVICE bool end_step(Step step) {
      products.keep_weights(scores);
      key_state.advance();
      return step.flags & Step::kLast;
    }

    // O /= sum, for the tile that has just ended. The mode stores it.
    DEVICE void epilogue(const Result& result) {
      const int stage = query_state.previous().stage();
      const Work done = shared.work[stage].load();
      softmax.report_max(result, patch_of(done), arguments.mode.queries_per_tile());
      float factors[2] = {result.normaliser[0], result.normaliser[1]};
      if constexpr (Storage::kNarrow || Config::quantised) {
        UNROLL for (float& each : factors) each *=
            arguments.problem.value_scale.at(done.batch, done.head);
      }
      output.scale_rows(factors);
      if constexpr (Config::quantised)
        products.scale_channels(output, arguments.kv, done.batch,
                                done.head / arguments.problem.group);
      arguments.mode.store(output, result.log_sum_exp, patch_of(done), part_in(stage),
                           shared.rows[stage].output, arguments.log_sum_exps);
      storing = true;
      output.clear();
    }

    // The output leaves from the stage of its queries, so new queries must wait until TMA has read
    // it.
    DEVICE void release_stored_tile() {
      if (!storing) return;
      wait_warp_stores<0>();
      shared.query_pipeline.consumer_release(query_state.previous());
      storing = false;
    }
  };

  static DEVICE void run(const Arguments& arguments) {
    if constexpr (Config::paged) {
      if (block_index() >= arguments.mode.list.tiles()) return;  // Consumers expect one at least.
    }
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) {
      prefetch_tensor_map(arguments.query);
      prefetch_tensor_map(arguments.kv.key.map);
      prefetch_tensor_map(arguments.kv.value.map);
      shared.query_pipeline.initialise(1, Block::kConsumerWarps);
      constexpr int kFillers = Storage::kNarrow ? Widener<Config, Storage>::kWarps : 1;
      shared.key_pipeline.initialise(kFillers, Block::kConsumerWarps);
      shared.value_pipeline.initialise(kFillers, Block::kConsumerWarps);
      if constexpr (Storage::kNarrow) shared.narrow.pipeline.initialise(1, kFillers);
      if constexpr (Storage::kSharesLoads)
        shared.tile_orders.pipeline.initialise(1, TileOrders::kLoaders - 1);
    }
    sync_block();  // Nobody may use a pipeline before its barriers are initialised.
    Block::run(
        [&] {
          if (elect()) ForwardProducer<Config, Mode>{arguments, shared}.run();
        },
        [&](int warp) {
          if constexpr (Storage::kNarrow)
            Widener<Config, Storage>{shared, kWarp * warp + lane_index()}.run();
          if constexpr (Storage::kSharesLoads)
            follow_orders<Mode::kReadsKeysOnce>(arguments.kv, shared, 1 + warp);
        },
        [&](int warp) {
          Consumer consumer{arguments, shared, warp};
          if constexpr (Config::quantised) {
            consumer.run_in_order();
          } else {
            consumer.run_overlapped();
          }
        });
  }
};
