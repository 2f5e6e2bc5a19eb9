// Attention forward for Hopper, after FlashAttention-3.
//
// A block keeps a tile of queries, 64 to a warpgroup, and walks the visible tiles of keys. Each
// step multiplies out the scores of one tile and the values of the one before, and computes the
// softmax while the second product runs. Steps run on across query tiles when two of those fit.
#pragma once

#include "attention/dropout.cuh"
#include "attention/flash/forward_producer.cuh"
#include "attention/mask.cuh"
#include "common/gemm.cuh"
#include "common/staging.cuh"
#include "common/warp_specialisation.cuh"

template <class Config>
struct FlashForward {
  using Element = typename Config::Element;
  using Arguments = ForwardArguments<Config>;
  using Storage = ForwardStorage<Config>;
  using RowSoftmax = Softmax<Config>;
  using Result = typename RowSoftmax::Result;
  static constexpr int kWarpgroups = Config::warpgroups, kKeys = Config::keys;
  static constexpr int kHead = Config::head_size, kValue = Config::value_size;
  static constexpr int kStages = Config::stages, kQueryStages = Config::query_stages;
  using Block = WarpSpecialisation<kWarpgroups, kWarpgroups == 2 ? 40 : 32>;
  static constexpr int kThreads = Block::kThreads;
  // Two warpgroups whose steps run on across tiles fall into turns by themselves.
  static constexpr bool kPingPong = kWarpgroups > 2 || kQueryStages == 1;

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
    PackedFragment<kKeys> weights;
    Fragment<kValue> output;

    DEVICE void run() {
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

    DEVICE bool next_tile() {
      shared.query_pipeline.consumer_wait(query_state);
      const Work next = shared.work[query_state.stage()].load();
      work = {next.batch, next.head, uniform(next.row), uniform(next.scale)};
      return work.row != Work::kNone;
    }

    DEVICE Patch<Config> patch_of(const Work& tile, int column = 0) const {
      return {arguments.problem, tile.batch, tile.head, tile.row, 16 * warp, column};
    }

    DEVICE void start_softmax() {
      const bool first_split = !Config::decoding || shared.splits[query_state.stage()].load() == 0;
      softmax.start(patch_of(work), first_split);
    }

    // Each kind of step returns whether it was the last of its query tile.

    DEVICE bool first_step() {
      const Step step = multiply_keys<true>();
      ping_pong.pass_turn();
      start_softmax();
      wgmma_wait<0>(scores);
      softmax_step(step);
      return end_step(step);
    }

    DEVICE bool middle_step() {
      const Step step = multiply_keys<false>();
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
      const Step step = multiply_keys<true>();
      multiply_values();
      ping_pong.pass_turn();
      const Result result = softmax.finish(arguments.problem);
      start_softmax();
      wgmma_wait<1>(scores);
      softmax_step(step);
      finish_values();
      store_tile(result);
      return end_step(step);
    }

    DEVICE void drain() {
      multiply_values();
      const Result result = softmax.finish(arguments.problem);
      finish_values();
      store_tile(result);
      release_stored_tile();
    }

    template <bool FIRST>
    DEVICE Step multiply_keys() {
      shared.key_pipeline.consumer_wait(key_state);
      const Step step = shared.steps[key_state.stage()].load();
      if constexpr (FIRST && Storage::kFetchesBias)
        shared.bias[warp].fetch(patch_of(work, step.column));
      ping_pong.wait_turn();
      wgmma_fence();
      gemm<Element, kHead>(scores, shared.rows[query_state.stage()].queries.rows(warp / 4 * 64),
                           shared.keys[key_state.stage()].rows(), false);
      wgmma_commit();
      return {step.column, uniform(step.flags)};
    }

    DEVICE void multiply_values() {
      const auto state = key_state.previous();
      shared.value_pipeline.consumer_wait(state);
      wgmma_fence(weights, output);
      gemm<Element>(output, weights, shared.values[state.stage()].columns(), true);
      wgmma_commit();
    }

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

    DEVICE bool softmax_step(Step step) {
      const int next_column =
          Storage::kFetchesBias ? shared.next_columns[key_state.stage()].load() : 0;
      if constexpr (!Storage::kStagesBias) shared.key_pipeline.consumer_release(key_state);
      const auto patch = patch_of(work, step.column);
      const auto bias = arrived_bias();
      const float factor = to_logits(scores, arguments.problem, work.scale, bias);
      apply_masks(scores, patch, step.flags,
                  [&] { return shared.band[query_state.stage()].load(); });
      const bool rescaled = softmax.update_max(scores, factor, bias);
      if constexpr (Storage::kStagesBias)
        shared.key_pipeline.consumer_release_after_loads(key_state);
      if constexpr (Storage::kFetchesBias) {
        if (!(step.flags & Step::kLast)) shared.bias[warp].fetch(patch_of(work, next_column));
      }
      softmax.exponentiate(scores, factor);
      drop_weights(scores, patch);
      return rescaled;
    }

    DEVICE bool end_step(Step step) {
      weights = scores.template packed<Element>();
      key_state.advance();
      return step.flags & Step::kLast;
    }

    DEVICE void store_tile(const Result& result) {
      const int stage = query_state.previous().stage();
      const Work done = shared.work[stage].load();
      output.scale_rows(result.normaliser);
      if constexpr (!Config::decoding) send_output(done, shared.rows[stage].output);

      const auto& problem = arguments.problem;
      const int height = Config::decoding ? arguments.decoding.tile_queries : Storage::kQueries;
      UNROLL for (int half = 0; half < 2; ++half) {
        const Row row = patch_of(done).own_row(half);
        if (row.position >= imin(done.row + height, problem.queries)) continue;
        const i64 index =
            (i64(done.batch) * problem.heads + row.head) * problem.queries + row.position;
        if (Config::decoding && arguments.decoding.partial_outputs) {
          store_split(index * arguments.decoding.splits.value + shared.splits[stage].load(), half,
                      result);
          continue;
        }
        if constexpr (Config::decoding) store_row(done.batch, row, half);
        if (output.first_column() == 0)
          arguments.log_sum_exps.store(index, result.log_sum_exp[half]);
      }
      storing = true;
      output.clear();
    }

    DEVICE void send_output(const Work& done, Tile<Storage::kQueries, kValue>& tile) {
      const int lane = fresh_lane_index();
      UNROLL for (int column = 0; column < kValue; column += 16) {
        tile.write(output.template packed<Element, 16>(column), 16 * warp, column, lane);
      }
      store_from_warp([&] {
        UNROLL for (int i = 0; i < tile.kPanels; ++i) {
          tma_store(arguments.output, tile.panel(i, 16 * warp), i * kPanel, done.head,
                    done.row + 16 * warp, done.batch);
        }
      });
    }

    // Decoding has few rows, which are not neighbours in memory. They leave from registers.

    DEVICE void store_row(int batch, Row row, int half) {
      const auto& decoding = arguments.decoding;
      output.store_row(half, decoding.output, decoding.row_start(batch, row.head, row.position),
                       decoding.value_size);
    }

    DEVICE void store_split(i64 index, int half, const Result& result) {
      const auto& decoding = arguments.decoding;
      output.store_row(half, decoding.partial_outputs, index * decoding.value_size,
                       decoding.value_size);
      if (output.first_column() == 0)
        decoding.partial_log_sum_exps.store(index, result.log_sum_exp[half]);
    }

    DEVICE void release_stored_tile() {
      if (!storing) return;
      wait_warp_stores<0>();
      shared.query_pipeline.consumer_release(query_state.previous());
      storing = false;
    }
  };

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) {
      prefetch_tensor_map(arguments.query);
      prefetch_tensor_map(arguments.key);
      prefetch_tensor_map(arguments.value.map);
      shared.query_pipeline.initialise(1, Block::kConsumerWarps);
      shared.key_pipeline.initialise(1, Block::kConsumerWarps);
      shared.value_pipeline.initialise(1, Block::kConsumerWarps);
    }
    sync_block();
    Block::run(
        [&] {
          if (elect()) ForwardProducer<Config>{arguments, shared}.run();
        },
        [&](int warp) { Consumer{arguments, shared, warp}.run(); });
  }
};
