// This file holds the native kernels that XLA calls. `backend.py` has the other side of each call.

#include "call.h"
#include "threefry.h"
#include "update.h"

namespace {

// Calls `visit(run, chunk)` for all chunks of `rows` in each run, on as many threads as one body is worth.
template <class Visit>
void each_chunk(Call& call, Index rows, Visit visit) {
  const Network& net = call.network();
  const Index chunks = divide_up(rows, kChunkRows), weights = net.params / (net.shared ? 1 : 2);
  call.threads.for_each(call.runs() * chunks, threads_worth(call.runs() * rows * weights),
                        [&](Index task) { visit(task / chunks, Chunk::in_order(task % chunks, rows)); });
}

// Calls `visit(run, threads)` for each run. Where runs are many, each has one thread to itself.
template <class Visit>
void each_run(Call& call, Visit visit) {
  if (call.runs() >= 2 * call.threads.count()) {
    call.threads.for_each(call.runs(), call.runs(), [&](Index run) {
      Threads alone;
      visit(run, alone);
    });
  } else {
    for (Index run = 0; run < call.runs(); ++run) visit(run, call.threads);
  }
}

// Sets `scratch.head` from the call's first two arguments: the parameters, and features [rows, width].
void infer(const Call& call, Index run, const Chunk& chunk, Body body, const Layer& head,
           const Scratch& scratch) {
  chunk.gather_features(call.argument(1, run), call.length(1, -1), scratch.features);
  const Pass pass(call.network(), body, call.argument(0, run), scratch, chunk);
  pass.forward_body();
  pass.forward_head(head);
}

void head_outputs(Call& call, Body body, const Layer& head) {
  each_chunk(call, call.length(1, -2), [&](Index run, const Chunk& chunk) {
    const Scratch scratch(call.network());
    infer(call, run, chunk, body, head, scratch);
    chunk.scatter(scratch.head, head.outputs, call.result(0, run));
  });
}

// (params, features) -> the logits and means
void actor(Call& call) { head_outputs(call, call.network().actor_body(), call.network().actor_head); }

// (params, the critic's features) -> values
void critic(Call& call) { head_outputs(call, call.network().critic_body(), call.network().critic_head); }

// (params, features, mask, Gumbel noise, normal noise) -> (discrete, continuous, log probability)
void act(Call& call) {
  const Network& net = call.network();
  each_chunk(call, call.length(1, -2), [&](Index run, const Chunk& chunk) {
    const Scratch scratch(net);
    infer(call, run, chunk, net.actor_body(), net.actor_head, scratch);
    const bool* mask = call.argument<bool>(2, run);
    if (mask) chunk.gather(mask, net.logits(), scratch.mask);
    chunk.gather_features(call.argument(3, run), net.logits(), scratch.noise);
    chunk.gather_features(call.argument(4, run), net.continuous, scratch.noise.from(net.logits()));
    for (Index row = 0; row < chunk.size; row += kLanes) {
      const Distribution distribution(net, call.argument(0, run), scratch, mask, row);
      distribution.sample();
      scratch.per_sample.set(0, row, distribution.log_prob());
    }
    chunk.scatter(scratch.discrete, net.branches, call.result<int32_t>(0, run));
    chunk.scatter(scratch.continuous, net.continuous, call.result(1, run));
    chunk.scatter(scratch.per_sample, 1, call.result(2, run));
  });
}

// These are the arguments of `gradient`, which ends at kTiles, and of `epochs`.
enum Argument {
  kParams,
  kCoefficients,
  kFeatures,  // this and the other samples are [tiles, block, ...]
  kMask,
  kDiscrete,
  kContinuous,
  kLogProb,
  kAdvantage,
  kTarget,
  kActive,
  kMinibatchScalars,  // [minibatches, 3]
  kTiles,             // [minibatches, tiles in each]
  kMu,
  kNu,
  kCount,
};

Gradient make_gradient(const Call& call, Index run, Threads& threads) {
  const TrainBatch samples{call.argument(kFeatures, run),
                           call.argument<bool>(kMask, run),
                           call.argument<int32_t>(kDiscrete, run),
                           call.argument(kContinuous, run),
                           call.argument(kLogProb, run),
                           call.argument(kAdvantage, run),
                           call.argument(kTarget, run),
                           call.argument<bool>(kActive, run)};
  return Gradient(call.network(), samples, call.length(kTiles, -1), call.length(kLogProb, -1), threads);
}

Minibatch read_minibatch(const Call& call, Index run, Index number) {
  const float* scalars = call.argument(kMinibatchScalars, run) + 3 * number;
  return {call.argument<int32_t>(kTiles, run) + number * call.length(kTiles, -1), scalars[0], scalars[1],
          scalars[2]};
}

Hyperparams read_hyperparams(const Call& call, Index run) {
  Hyperparams c;
  std::memcpy(&c, call.argument(kCoefficients, run), sizeof c);
  return c;
}

// (arguments up to kTiles, for one minibatch) -> (flat gradient, statistics)
void gradient(Call& call) {
  each_run(call, [&](Index run, Threads& threads) {
    Gradient gradient = make_gradient(call, run, threads);
    gradient.compute(call.argument(kParams, run), read_hyperparams(call, run), read_minibatch(call, run, 0));
    std::memcpy(call.result(0, run), gradient.values(), call.network().params * sizeof(float));
    std::memcpy(call.result(1, run), gradient.stats(), kStats * sizeof(float));
  });
}

// (all arguments) -> (params, mu, nu, count, totals)
void epochs(Call& call) {
  each_run(call, [&](Index run, Threads& threads) {
    Gradient gradient = make_gradient(call, run, threads);
    Adam adam(call.network().params, call.argument(kParams, run), call.argument(kMu, run),
              call.argument(kNu, run), *call.argument<int32_t>(kCount, run));
    auto minibatch_at = [&](Index number) { return read_minibatch(call, run, number); };
    run_epochs(adam, gradient, read_hyperparams(call, run), call.length(kTiles, -2), minibatch_at, threads,
               call.result(4, run));
    adam.copy_to(call.result(0, run), call.result(1, run), call.result(2, run), call.result<int32_t>(3, run));
  });
}

// (the key's two words, the counter's two words) -> the hash's two words, all of one shape
void hash(Call& call) {
  constexpr Index kPiece = 4096, kOperations = 100;  // the elements of a task, and the work on each
  const uint32_t* inputs[4];
  for (int i = 0; i < 4; ++i) inputs[i] = call.argument<uint32_t>(i, 0);
  uint32_t* const outputs[2] = {call.result<uint32_t>(0, 0), call.result<uint32_t>(1, 0)};
  const Index size = call.size(0);
  call.threads.for_each(divide_up(size, kPiece), threads_worth(kOperations * size), [&](Index piece) {
    const Index end = smaller((piece + 1) * kPiece, size);
    Index first = piece * kPiece;
    for (; first + kLanes <= end; first += kLanes) threefry_at(inputs, outputs, first, kLanes);
    if (first < end) threefry_at(inputs, outputs, first, end - first);
  });
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
XLA_FFI_Error* ppo_jax_actor(XLA_FFI_CallFrame* frame) { return handle(frame, actor); }
XLA_FFI_Error* ppo_jax_critic(XLA_FFI_CallFrame* frame) { return handle(frame, critic); }
XLA_FFI_Error* ppo_jax_act(XLA_FFI_CallFrame* frame) { return handle(frame, act); }
XLA_FFI_Error* ppo_jax_gradient(XLA_FFI_CallFrame* frame) { return handle(frame, gradient); }
XLA_FFI_Error* ppo_jax_epochs(XLA_FFI_CallFrame* frame) { return handle(frame, epochs); }
XLA_FFI_Error* ppo_jax_threefry(XLA_FFI_CallFrame* frame) { return handle(frame, hash); }
}
#pragma GCC visibility pop
