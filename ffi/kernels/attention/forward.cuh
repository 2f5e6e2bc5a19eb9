// Attention forward for Hopper, after FlashAttention-3.
//
// A block keeps a tile of queries, 64 to a warpgroup, and walks the visible tiles of keys. Each
// step multiplies out the scores of one tile and the values of the one before, and computes the
// softmax while the second product runs. Steps run on across query tiles when two of those fit.
#pragma once

#include "attention/problem.cuh"
#include "attention/softmax.cuh"
#include "common/multiply.cuh"
#include "common/outbox.cuh"
#include "common/ring.cuh"
#include "common/roles.cuh"

template <class Config>
struct AttentionForward {
  using Element = typename Config::Element;
  static constexpr int kWarpgroups = Config::warpgroups;
  static constexpr int kQueries = 64 * kWarpgroups, kKeys = Config::keys;
  static constexpr int kHead = Config::head_size, kValue = Config::value_size;
  static constexpr int kStages = Config::stages, kQueryStages = Config::query_stages;
  using Block = Roles<kWarpgroups, kWarpgroups == 2 ? 40 : 32>;
  static constexpr int kThreads = Block::kThreads;

  struct Arguments {
    TensorMap query, key, value, output;  // Axes: size, head, position, batch.
    Problem problem;
    Schedule schedule;
    Global<float> log_sum_exp;  // (batch, head, query)
  };

  using QueryTile = Tile<kQueries, kHead>;
  using KeyTile = Tile<kKeys, kHead>;
  using ValueTile = Tile<kKeys, kValue>;

  struct Storage {
    union {
      QueryTile queries;
      Tile<kQueries, kValue> output;  // Leaves from where its queries were.
    } rows[kQueryStages];
    KeyTile keys[kStages];
    ValueTile values[kStages];
    Shared<Work> work[kQueryStages];
    Shared<Band> band[kQueryStages];
    Shared<Step> steps[kStages];
    Ring<kQueryStages> query_ring;
    Ring<kStages> key_ring, value_ring;
  };

  // One thread. Keys run a step ahead of values, which is the order of their use.
  struct Loader {
    const Arguments& arguments;
    Storage& shared;
    Slot<kQueryStages> query_slot;
    Slot<kStages> key_slot;
    struct {
      int batch, head, key = Work::kNone;
    } owed;

    DEVICE void run() {
      const Problem& problem = arguments.problem;
      const Schedule& schedule = arguments.schedule;
      for (int tile = schedule.first(); tile < schedule.tiles; tile = schedule.after(tile)) {
        const auto [batch, head, rank] = schedule.locate(tile);
        const int query = (ceil_div(problem.queries, kQueries) - 1 - rank) * kQueries;
        const int key_head = head / problem.group;
        const Band band = problem.band.at(batch, head);
        load_queries({batch, head, query, problem.scale.at(batch, head)}, band);

        const Range visible = band.visible_tiles<kQueries, kKeys>(query);
        NO_UNROLL for (int i = visible.end - 1; i >= visible.begin; --i) {
          const bool crosses = band.crosses<kQueries, kKeys>(query, i * kKeys);
          const int flags = crosses * Step::kCrossesMask | (i == visible.begin) * Step::kLast;
          load_keys(batch, key_head, {i * kKeys, flags});
        }
        if (kQueryStages == 1) load_owed_values();
      }
      load_owed_values();
      shared.query_ring.acquire(query_slot);
      shared.work[query_slot.stage()].store({0, 0, Work::kNone, 0});
      shared.query_ring.expect(query_slot, 0);
    }

    DEVICE void load_queries(const Work& work, const Band& band) {
      const int stage = query_slot.stage();
      shared.query_ring.acquire(query_slot);
      shared.work[stage].store(work);
      shared.band[stage].store(band);
      const u32 barrier = shared.query_ring.expect(query_slot, QueryTile::kBytes);
      shared.rows[stage].queries.load(arguments.query, barrier, 0, work.head, work.row, work.batch);
      query_slot.advance();
    }

    DEVICE void load_keys(int batch, int head, Step step) {
      shared.key_ring.acquire(key_slot);
      shared.steps[key_slot.stage()].store(step);
      const u32 barrier = shared.key_ring.expect(key_slot, KeyTile::kBytes);
      shared.keys[key_slot.stage()].load(arguments.key, barrier, 0, head, step.column, batch);
      load_owed_values();
      owed = {batch, head, step.column};
      key_slot.advance();
    }

    DEVICE void load_owed_values() {
      if (owed.key == Work::kNone) return;
      const auto slot = key_slot.previous();
      shared.value_ring.acquire(slot);
      const u32 barrier = shared.value_ring.expect(slot, ValueTile::kBytes);
      shared.values[slot.stage()].load(arguments.value, barrier, 0, owed.head, owed.key,
                                       owed.batch);
      owed.key = Work::kNone;
    }
  };

  struct Computer {
    const Arguments& arguments;
    Storage& shared;
    const int warp;
    Turns<kWarpgroups> turns{warp / 4};
    Slot<kQueryStages> query_slot;
    Slot<kStages> key_slot;
    bool storing = false;  // The previous tile's output still occupies its stage.
    int query;
    float scale;
    Softmax softmax;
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
        query_slot.advance();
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
      turns.finish();
    }

    DEVICE bool next_tile() {
      shared.query_ring.wait(query_slot);
      const Work work = shared.work[query_slot.stage()].load();
      query = uniform(work.row);
      scale = uniform(work.scale);
      return query != Work::kNone;
    }

    // Each kind of step returns whether it was the last of its query tile.

    DEVICE bool first_step() {
      const Step step = multiply_keys();
      turns.pass();
      softmax = Softmax();
      finish_products<0>(scores);
      weigh(step);
      return end_step(step);
    }

    DEVICE bool middle_step() {
      const Step step = multiply_keys();
      multiply_values();
      turns.pass();
      release_stored_tile();
      finish_products<1>(scores);
      const bool shrunk = weigh(step);
      finish_values();
      if (shrunk) output.scale_rows(softmax.shrink);
      return end_step(step);
    }

    // The first keys of one query tile, and the last values of the one before.
    DEVICE bool bridge_step() {
      const Step step = multiply_keys();
      multiply_values();
      turns.pass();
      const Softmax::Result result = softmax.finish();
      softmax = Softmax();
      finish_products<1>(scores);
      weigh(step);
      finish_values();
      store_tile(result);
      return end_step(step);
    }

    DEVICE void drain() {
      multiply_values();
      const Softmax::Result result = softmax.finish();
      finish_values();
      store_tile(result);
      release_stored_tile();
    }

    DEVICE Step multiply_keys() {
      shared.key_ring.wait(key_slot);
      const Step step = shared.steps[key_slot.stage()].load();
      turns.take();
      begin_products();
      multiply<Element, kHead>(scores, shared.rows[query_slot.stage()].queries.rows(warp / 4 * 64),
                               shared.keys[key_slot.stage()].rows(), false);
      commit_products();
      return {step.column, uniform(step.flags)};
    }

    DEVICE void multiply_values() {
      const auto slot = key_slot.previous();
      shared.value_ring.wait(slot);
      begin_products(weights, output);
      multiply<Element>(output, weights, shared.values[slot.stage()].columns(), true);
      commit_products();
    }

    DEVICE void finish_values() {
      scores.pin();
      shared.value_ring.hold_back_products(key_slot.previous());
      finish_products<0>(output);
      shared.value_ring.release(key_slot.previous());
    }

    DEVICE bool weigh(Step step) {
      shared.key_ring.release(key_slot);
      const float factor = to_logits(scores, scale);
      if (step.flags & Step::kCrossesMask) {
        const Band band = shared.band[query_slot.stage()].load();
        band.apply(scores, query + 16 * warp, step.column, -kInfinity);
      }
      return softmax.update(scores, factor);
    }

    DEVICE bool end_step(Step step) {
      weights = scores.template packed<Element>();
      key_slot.advance();
      return step.flags & Step::kLast;
    }

    DEVICE void store_tile(const Softmax::Result& result) {
      const int stage = query_slot.previous().stage();
      const Work work = shared.work[stage].load();
      const int row = work.row + 16 * warp;

      auto& tile = shared.rows[stage].output;
      output.scale_rows(result.normaliser);
      UNROLL for (int column = 0; column < kValue; column += 16) {
        tile.write(output.template packed<Element, 16>(column), 16 * warp, column);
      }
      store_from_warp([&] {
        UNROLL for (int i = 0; i < tile.kPanels; ++i) {
          tma_store(arguments.output, tile.panel(i, 16 * warp), i * kPanel, work.head, row,
                    work.batch);
        }
      });
      storing = true;
      output.clear();

      const Problem& problem = arguments.problem;
      const i64 first = (i64(work.batch) * problem.heads + work.head) * problem.queries;
      UNROLL for (int half = 0; half < 2; ++half) {
        const int position = row + output.row(half);
        if (output.first_column() == 0 && position < problem.queries) {
          arguments.log_sum_exp.store(first + position, result.log_sum_exp[half]);
        }
      }
    }

    DEVICE void release_stored_tile() {
      if (!storing) return;
      wait_warp_stores<0>();
      shared.query_ring.release(query_slot.previous());
      storing = false;
    }
  };

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    if (thread_index() == 0) {
      prefetch_tensor_map(arguments.query);
      prefetch_tensor_map(arguments.key);
      prefetch_tensor_map(arguments.value);
      shared.query_ring.initialise(1, Block::kComputeWarps);
      shared.key_ring.initialise(1, Block::kComputeWarps);
      shared.value_ring.initialise(1, Block::kComputeWarps);
    }
    sync_block();
    Block::run(
        [&] {
          if (elect()) Loader{arguments, shared}.run();
        },
        [&](int warp) { Computer{arguments, shared, warp}.run(); });
  }
};
