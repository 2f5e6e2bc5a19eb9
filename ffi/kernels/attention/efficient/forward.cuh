// Attention forward on mma.sync, after FlashAttention-2.
#pragma once

#include "attention/dropout.cuh"
#include "attention/efficient/block.cuh"
#include "attention/mask.cuh"
#include "attention/softmax.cuh"

template <class Config>
struct EfficientForward {
  using Block = EfficientBlock<Config, false, false>;
  using Storage = typename Block::Storage;
  static constexpr int kThreads = Block::kThreads, kResidentBlocks = Config::resident_blocks;

  struct Arguments {
    BlockArguments<Config> block;
    Positions<typename Config::Element> output;
    LogSumExps log_sum_exps;
  };

  static DEVICE void run(const Arguments& arguments) {
    Block block(arguments.block);
    Storage& shared = block.shared;
    const auto& problem = block.problem;
    Softmax<Config> softmax;
    softmax.start(block.patch());
    Fragment<Config::value_size> output;
    output.clear();

    // S = Q K^T, P = exp(S - m), O += P V
    block.mainloop([&] {
      typename Block::Scores scores;
      block.multiply(scores, shared.head_pair);
      const auto bias = shared.bias[block.warp].template arrived<1>();
      const float factor = problem.score_changes.apply(scores, block.scale, bias);
      apply_masks(scores, block.patch(), block.flags, [&] { return block.band; });
      if (softmax.update_max(scores, factor, bias)) output.scale_rows(softmax.rescale);
      softmax.exponentiate(scores, factor);
      drop_weights(scores, block.patch());
      block.accumulate(output, scores, shared.value_pair);
    });

    // Epilogue: O /= sum
    const auto result = softmax.finish(problem);
    output.scale_rows(result.normaliser);
    block.store(output, arguments.output);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Row row = block.patch().own_row(half);
      if (block.slice == 0 && output.first_column() == 0 && row.position < problem.queries) {
        arguments.log_sum_exps.store(problem.query_index(block.batch, row),
                                     result.log_sum_exp[half]);
      }
    }
  }
};
