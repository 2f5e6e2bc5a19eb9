// The forward's arguments, its shared memory, and the producer that fills it.
#pragma once

#include "attention/flash/work.cuh"
#include "attention/kv_loader.cuh"
#include "attention/schedule.cuh"
#include "attention/split_kv.cuh"
#include "attention/tile_iterator.cuh"
#include "common/pipeline.cuh"

template <class Config, class Mode>
struct ForwardArguments {
  TensorMap query;  // Axes: size, head, position, batch.
  KvLoader<PositionsMap> kv;
  TensorMap bias;  // Axes: key, query, head, batch. Only if it is staged.
  Problem<Config> problem;
  Schedule schedule;
  LogSumExps log_sum_exps;
  Mode mode;
};

template <class Config>
struct ForwardStorage {
  static constexpr int kQueries = 64 * Config::warpgroups, kKeys = Config::keys;
  static constexpr int kStages = Config::stages, kQueryStages = Config::query_stages;
  using QueryTile = Tile<kQueries, Config::head_size>;
  using KeyTile = Tile<kKeys, Config::head_size>;
  using ValueTile = Tile<kKeys, Config::value_size>;

  // A staged bias arrives with the keys. Otherwise each warp fetches its own patch.
  static constexpr bool kStagesBias = Config::staged_bias;
  static constexpr bool kFetchesBias = Config::has_bias && !kStagesBias;
  using BiasTile = Tile<kQueries, kKeys>;

  union {
    QueryTile queries;
    Tile<kQueries, Config::value_size> output;  // Leaves from where its queries were.
  } rows[kQueryStages];
  KeyTile keys[kStages];
  ValueTile values[kStages];
  If<kStagesBias, BiasTile> bias_tiles[kStages];
  BiasBufferIf<Config, kKeys, false, kFetchesBias> bias[4 * Config::warpgroups];
  // What the producer tells the consumers, with the queries and with the keys.
  Shared<Work> work[kQueryStages];
  Shared<Band> band[kQueryStages];
  Shared<int> parts[kQueryStages];  // Which split of the keys, or which slice of the values.
  Shared<Step> steps[kStages];
  Shared<int> next_columns[kStages];
  Pipeline<kQueryStages> query_pipeline;
  Pipeline<kStages> key_pipeline, value_pipeline;
};

// One thread. Keys run a step ahead of values, which is the order of their use.
template <class Config, class Mode>
struct ForwardProducer {
  using Storage = ForwardStorage<Config>;

  const ForwardArguments<Config, Mode>& arguments;
  Storage& shared;
  PipelineState<Config::query_stages> query_state;
  PipelineState<Config::stages> key_state;
  PositionRange owed = {0, 0, Work::kNone, 0};  // The values of the keys that went out last.
  int owed_feature = 0;

  DEVICE void run() {
    const Schedule& schedule = arguments.schedule;
    for (int tile = schedule.first(); tile < schedule.tiles; tile = schedule.after(tile)) {
      load_tile(schedule.locate(tile, arguments.problem, arguments.mode.splits() * Config::slices));
      if (Config::query_stages == 1) load_owed_values();
    }
    load_owed_values();
    // One more stage, with no queries, tells the consumers to stop.
    shared.query_pipeline.producer_acquire(query_state);
    shared.work[query_state.stage()].store({0, 0, Work::kNone, 0});
    shared.query_pipeline.producer_expect(query_state, 0);
  }

  DEVICE void load_tile(TileIndex index) {
    const auto& problem = arguments.problem;
    const int height = arguments.mode.queries_per_tile();
    const int packed = Config::packs_heads ? problem.packed_heads.value : 1;
    const int slice = index.rank % Config::slices;
    index.rank /= Config::slices;
    const Split split = arguments.mode.take_split(index.rank);
    const int batch = index.batch, head = index.head * packed, key_head = head / problem.group;
    const int query = height * problem.tile_of_rank(batch, index.head, index.rank,
                                                    ceil_div(problem.queries, height));
    TileIterator<Config, Config::keys> tiles(problem, problem.band.at(batch, head), batch,
                                             index.head, query, height, split);
    tiles.ignore_rows_from(problem.queries);

    const int stage = query_state.stage();
    shared.query_pipeline.producer_acquire(query_state);
    shared.work[stage].store({batch, head, query, problem.scale.at(batch, head)});
    shared.band[stage].store(tiles.band);
    if constexpr (Mode::kHasParts) shared.parts[stage].store(split.index + slice);
    const int bytes = Storage::QueryTile::kPanels * height * packed * kPanelRowBytes;
    const u32 barrier = shared.query_pipeline.producer_expect(query_state, bytes);
    shared.rows[stage].queries.load(arguments.query, barrier, 0, head, query, batch);
    query_state.advance();

    Step step;
    NO_UNROLL do {
      step = tiles.next();
      const PositionRange keys = {batch, key_head, step.column, tiles.band.columns};
      const u32 barrier = load_keys(keys, step, tiles.column());
      if constexpr (Storage::kStagesBias) {
        const auto& bias = problem.bias;
        shared.bias_tiles[key_state.stage()].load(arguments.bias, barrier, step.column, query,
                                                  bias.head_stride ? head : 0,
                                                  bias.own_batch(batch));
      }
      load_owed_values();
      owed = keys, owed_feature = slice * Config::value_size;
      key_state.advance();
    }
    while (!(step.flags & Step::kLast));
  }

  // The masks remove whatever a key past the length holds, so padding need not become zeros.
  DEVICE u32 load_keys(PositionRange keys, Step step, int next_column) {
    constexpr int kBytes =
        Storage::KeyTile::kBytes + Storage::kStagesBias * Storage::BiasTile::kBytes;
    const int stage = key_state.stage();
    shared.key_pipeline.producer_acquire(key_state);
    shared.steps[stage].store(step);
    if constexpr (Storage::kFetchesBias) shared.next_columns[stage].store(next_column);
    const u32 barrier = shared.key_pipeline.producer_expect(key_state, kBytes);
    arguments.kv.load_keys(shared.keys[stage], keys,
                           CopyByTma<false, Mode::kReadsKeysOnce>{barrier});
    return barrier;
  }

  // A weight of zero does not remove a NaN, so values past the length become zeros.
  DEVICE void load_owed_values() {
    if (owed.first == Work::kNone) return;
    const auto state = key_state.previous();
    shared.value_pipeline.producer_acquire(state);
    const u32 barrier = shared.value_pipeline.producer_expect(state, Storage::ValueTile::kBytes);
    arguments.kv.load_values(
        shared.values[state.stage()], owed,
        CopyByTma<Config::ragged, Mode::kReadsKeysOnce>{barrier, owed_feature});
    owed.first = Work::kNone;
  }
};
