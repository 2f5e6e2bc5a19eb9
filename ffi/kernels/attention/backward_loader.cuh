// The backward's shapes, its shared memory, and the thread that fills it.
#pragma once

#include "attention/gradient_layout.cuh"
#include "attention/problem.cuh"
#include "common/outbox.cuh"
#include "common/ring.cuh"

struct BackwardArguments {
  TensorMap query, key, value, output_gradient, key_gradient, value_gradient;
  Problem problem;
  Schedule schedule;
  Global<float> statistics, query_gradient;
};

template <class Config>
struct BackwardStorage {
  static constexpr int kQueries = Config::queries, kKeys = Config::keys, kStages = Config::stages;

  // A warpgroup's registers hold the gradients of 64 keys and values up to a size of 128. With
  // wider heads the two warpgroups share 64 keys, and each keeps half of the features.
  static constexpr bool kWide = kKeys == 64;
  static constexpr int kHeadTile = kWide ? round_up(Config::head_size, 128) : Config::head_size;
  static constexpr int kValueTile = kWide ? round_up(Config::value_size, 128) : Config::value_size;
  static constexpr int kScoreStages = kWide ? 1 : 2;

  using Layout = QueryGradientLayout<kQueries, Config::head_size>;
  using Statistics = RowStatistics<kQueries>;
  using KeyTile = Tile<kKeys, kHeadTile>;
  using ValueTile = Tile<kKeys, kValueTile>;
  using QueryTile = Tile<kQueries, kHeadTile>;
  using OutputTile = Tile<kQueries, kValueTile>;
  static constexpr int kOutboxBytes = kWide ? 2048 : 4 * Layout::kWarpFloats;

  KeyTile keys;
  ValueTile values;
  QueryTile queries[kStages];
  OutputTile output_gradients[kStages];
  Tile<kQueries, kKeys> scores[2];  // Two stages of their gradient; if wide, it and the weights.
  union {
    u8 query_gradient[kOutboxBytes];
    Outbox<larger(kOutboxBytes / 2048, 1)> panels;
  } outboxes[8];
  Statistics statistics[kStages];
  Shared<Work> work;
  Shared<Band> band;
  Shared<Step> steps[kStages];
  Shared<int> scratch_tiles[kStages];
  Ring<1> key_ring;
  Ring<kStages> query_ring;
  Ring<kScoreStages> score_ring;
};

template <class Config>
struct BackwardLoader {
  using Storage = BackwardStorage<Config>;
  static constexpr int kQueries = Config::queries, kKeys = Config::keys;

  const BackwardArguments& arguments;
  Storage& shared;
  Slot<1> key_slot;
  Slot<Config::stages> query_slot;

  DEVICE void run() {
    const Problem& problem = arguments.problem;
    const Schedule& schedule = arguments.schedule;
    for (int tile = schedule.first(); tile < schedule.tiles; tile = schedule.after(tile)) {
      const auto [batch, key_head, rank] = schedule.locate(tile);
      const int key = rank * kKeys, first_head = key_head * problem.group;
      const Band band = problem.band.at(batch, first_head).transposed();
      const Range visible = band.visible_tiles<kKeys, kQueries>(key);

      // Every block starts from the last query, so blocks close in time find each other's tiles
      // in the L2 cache. The first queries go out before the keys, whose stage frees up later.
      bool keys_loaded = false;
      NO_UNROLL for (int i = visible.end - 1; i >= visible.begin; --i) {
        const int crosses = band.crosses<kKeys, kQueries>(key, i * kQueries) * Step::kCrossesMask;
        NO_UNROLL for (int member = problem.group - 1; member >= 0; --member) {
          const bool last = i == visible.begin && member == 0;
          load_queries(batch, first_head + member, {i * kQueries, crosses | last * Step::kLast});
          if (!keys_loaded)
            load_keys({batch, key_head, key, problem.scale.at(batch, first_head)}, band);
          keys_loaded = true;
        }
      }
    }
    shared.key_ring.acquire(key_slot);
    shared.work.store({0, 0, Work::kNone, 0});
    shared.key_ring.expect(key_slot, 0);
  }

  DEVICE void load_keys(const Work& work, const Band& band) {
    shared.key_ring.acquire(key_slot);
    shared.work.store(work);
    shared.band.store(band);
    const u32 barrier = shared.key_ring.expect(key_slot, sizeof shared.keys + sizeof shared.values);
    shared.keys.load(arguments.key, barrier, 0, work.head, work.row, work.batch);
    shared.values.load(arguments.value, barrier, 0, work.head, work.row, work.batch);
    key_slot.advance();
  }

  DEVICE void load_queries(int batch, int head, Step step) {
    constexpr int kStatisticsBytes = sizeof(typename Storage::Statistics);
    constexpr int kBytes =
        Storage::QueryTile::kBytes + Storage::OutputTile::kBytes + kStatisticsBytes;
    const Problem& problem = arguments.problem;
    const int scratch_tile = (batch * problem.heads + head) * ceil_div(problem.queries, kQueries) +
                             step.column / kQueries;
    const int stage = query_slot.stage();

    shared.query_ring.acquire(query_slot);
    shared.steps[stage].store(step);
    shared.scratch_tiles[stage].store(scratch_tile);
    const u32 barrier = shared.query_ring.expect(query_slot, kBytes);
    shared.queries[stage].load(arguments.query, barrier, 0, head, step.column, batch);
    shared.output_gradients[stage].load(arguments.output_gradient, barrier, 0, head, step.column,
                                        batch);
    bulk_load(shared_address(shared.statistics + stage), arguments.statistics,
              i64(scratch_tile) * 2 * kQueries, kStatisticsBytes, barrier);
    query_slot.advance();
  }
};
