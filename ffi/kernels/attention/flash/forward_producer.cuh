// The forward's shapes, its shared memory, and the thread that fills it.
#pragma once

#include "attention/flash/schedule.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_iterator.cuh"
#include "common/pipeline.cuh"

// In decoding, a tile's rows are several heads of a few queries, and its keys may be split in
// splits.
template <class Element>
struct Decoding {
  Global<Element> output;
  i64 batch_stride, head_stride, query_stride;
  Global<float> partial_outputs;  // (batch, head, query, split, size). Absent with one split.
  Global<LogSumExp> partial_log_sum_exps;  // (batch, head, query, split)
  FastDivmod splits;
  int tile_queries;
  int value_size;

  DEVICE i64 row_start(int batch, int head, int query) const {
    return batch * batch_stride + head * head_stride + query * query_stride;
  }
};

template <class Config>
struct ForwardArguments {
  TensorMap query, key;  // Axes: size, head, position, batch.
  PositionsMap value;
  TensorMap output;
  TensorMap bias;  // Axes: key, query, head, batch. Only if it is staged.
  Problem<Config> problem;
  Schedule schedule;
  LogSumExps log_sum_exps;
  Decoding<typename Config::Element> decoding;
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
  Shared<Work> work[kQueryStages];
  Shared<Band> band[kQueryStages];
  Shared<int> splits[kQueryStages];
  Shared<Step> steps[kStages];
  Shared<int> next_columns[kStages];
  Pipeline<kQueryStages> query_pipeline;
  Pipeline<kStages> key_pipeline, value_pipeline;
};

// One thread. Keys run a step ahead of values, which is the order of their use.
template <class Config>
struct ForwardProducer {
  using Storage = ForwardStorage<Config>;
  static constexpr bool kOnce = Config::decoding;  // Keys and values are not read again.

  const ForwardArguments<Config>& arguments;
  Storage& shared;
  PipelineState<Config::query_stages> query_state;
  PipelineState<Config::stages> key_state;
  struct {
    int batch, head, length, key = Work::kNone;
  } owed;

  DEVICE void run() {
    const Schedule& schedule = arguments.schedule;
    for (int tile = schedule.first(); tile < schedule.tiles; tile = schedule.after(tile)) {
      load_tile(schedule.locate(tile));
      if (Config::query_stages == 1) load_owed_values();
    }
    load_owed_values();
    shared.query_pipeline.producer_acquire(query_state);
    shared.work[query_state.stage()].store({0, 0, Work::kNone, 0});
    shared.query_pipeline.producer_expect(query_state, 0);
  }

  DEVICE void load_tile(TileIndex index) {
    const auto& problem = arguments.problem;
    int height = Storage::kQueries, packed = 1, split = 0, splits = 1;
    if constexpr (Config::decoding) {
      height = arguments.decoding.tile_queries;
      packed = problem.packed_heads.value;
      splits = arguments.decoding.splits.value;
      split = arguments.decoding.splits.divmod(index.rank);
    }
    const int batch = index.batch, head = index.head * packed, key_head = head / problem.group;
    const int query = (ceil_div(problem.queries, height) - 1 - index.rank) * height;
    TileIterator<Config, Config::keys> tiles(problem, problem.band.at(batch, head), batch,
                                             index.head, query, height, 1, split, splits);
    tiles.ignore_rows_from(problem.queries);

    const int stage = query_state.stage();
    shared.query_pipeline.producer_acquire(query_state);
    shared.work[stage].store({batch, head, query, problem.scale.at(batch, head)});
    shared.band[stage].store(tiles.band);
    if constexpr (Config::decoding) shared.splits[stage].store(split);
    const int bytes = Storage::QueryTile::kPanels * height * packed * kPanelRowBytes;
    const u32 barrier = shared.query_pipeline.producer_expect(query_state, bytes);
    shared.rows[stage].queries.load(arguments.query, barrier, 0, head, query, batch);
    query_state.advance();

    Step step;
    NO_UNROLL do {
      step = tiles.next();
      const u32 barrier = load_keys(batch, key_head, step, tiles.column());
      if constexpr (Storage::kStagesBias) {
        const auto& bias = problem.bias;
        shared.bias_tiles[key_state.stage()].load(arguments.bias, barrier, step.column, query,
                                                  bias.head_stride ? head : 0,
                                                  bias.own_batch(batch));
      }
      load_owed_values();
      owed = {batch, key_head, tiles.band.columns, step.column};
      key_state.advance();
    }
    while (!(step.flags & Step::kLast));
  }

  DEVICE u32 load_keys(int batch, int head, Step step, int next_column) {
    constexpr int kBytes =
        Storage::KeyTile::kBytes + Storage::kStagesBias * Storage::BiasTile::kBytes;
    const int stage = key_state.stage();
    shared.key_pipeline.producer_acquire(key_state);
    shared.steps[stage].store(step);
    if constexpr (Storage::kFetchesBias) shared.next_columns[stage].store(next_column);
    const u32 barrier = shared.key_pipeline.producer_expect(key_state, kBytes);
    shared.keys[stage].template load<kOnce>(arguments.key, barrier, 0, head, step.column, batch);
    return barrier;
  }

  // The masks remove whatever a key past the length holds, but not a NaN in its value.
  DEVICE void load_owed_values() {
    if (owed.key == Work::kNone) return;
    const auto state = key_state.previous();
    shared.value_pipeline.producer_acquire(state);
    const u32 barrier = shared.value_pipeline.producer_expect(state, Storage::ValueTile::kBytes);
    load_positions<Config::ragged, kOnce>(shared.values[state.stage()], arguments.value, barrier,
                                          owed.batch, owed.head, owed.key, owed.length);
    owed.key = Work::kNone;
  }
};
