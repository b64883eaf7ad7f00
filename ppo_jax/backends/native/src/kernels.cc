// The native kernels that XLA calls. `backend.py` has the other side of each call.

#include "call.h"
#include "muon.h"
#include "threefry.h"

namespace {

// Calls `visit(run, threads)` for each run. Where runs are many, each has one thread to itself.
[[gnu::noinline]] void each_run(Call& call, Callable<Index, Threads&> visit) {
  if (call.runs() >= 2 * call.threads.count()) {
    call.threads.for_each(call.runs(), call.runs(), [&](Index run) {
      Threads alone;
      visit(run, alone);
    });
  } else {
    for (Index run = 0; run < call.runs(); ++run) visit(run, call.threads);
  }
}

// All calls that run a network start with these arguments. They end with the inputs of its encoders.
enum Argument { kParams, kFeatures, kMemory, kOwn };

Samples read_samples(const Call& call, Index run, int first_encoder) {
  Samples samples;
  samples.features = call.argument(kFeatures, run), samples.memory = call.argument(kMemory, run);
  samples.features_end = samples.features + call.size(kFeatures) / call.runs();
  samples.memory_end = samples.memory + call.size(kMemory) / call.runs();
  samples.feature_width = call.length(kFeatures, -1), samples.memory_width = call.length(kMemory, -1);
  samples.encoder_inputs.reserve(call.arguments() - first_encoder);
  for (int i = first_encoder; i < call.arguments(); ++i) {
    samples.encoder_inputs[i - first_encoder] = call.encoder_input(i, run);
  }
  return samples;
}

// Runs the encoders of some bodies on single steps, and calls `visit(pass, chunk)` for each chunk.
[[gnu::noinline]] void infer(const Network& net, const Weights& weights, const Samples& samples,
                             const Sequences& all, Range bodies, Threads& threads,
                             Callable<const Pass&, const Chunk&> visit) {
  if (!all.count()) return;
  Wave wave(net, samples, all, false, threads);
  for (Index number = 0; number < wave.count(); ++number) {
    wave.start(all, number);
    const Range rows{0, wave.sequences().count()};
    Index work = 0;
    for (Index i = bodies.first; i < bodies.end; ++i) {
      wave.forward(net.bodies[i], weights);
      work += rows.size() * net.bodies[i].multiply_adds;
    }
    constexpr Index kRows = 48;
    threads.for_each(divide_up(rows.size(), kRows), threads_worth(work), [&](Index task) {
      const Chunk chunk(net, wave.sequences().part(rows.cut(task, kRows)));
      visit(Pass(net, weights, wave, chunk), chunk);
    });
  }
}

Sequences all_rows(const Call& call) { return {{0, call.length(kFeatures, -2)}}; }

// (flat parameters) -> packed parameters
void pack(Call& call) {
  for (Index run = 0; run < call.runs(); ++run)
    ::pack(call.network(), call.argument(0, run), call.result(0, run));
}

// (packed parameters, features, memory, encoders' inputs) -> the logits and means
void actor(Call& call) {
  const Network& net = call.network();
  each_run(call, [&](Index run, Threads& threads) {
    const Weights weights{call.argument(kParams, run)};
    const Samples samples = read_samples(call, run, kOwn);
    infer(net, weights, samples, all_rows(call), {0, 1}, threads, [&](const Pass& pass, const Chunk& chunk) {
      const Panel head = chunk.panel(net.panels.head);
      pass.forward(net.actor());
      forward_head(net.actor_head, weights, chunk, head);
      chunk.scatter(head, net.actor_head.bias.width, call.result(0, run));
    });
  });
}

// (packed parameters, features, memory, which rows are wanted, encoders' inputs) -> their values, or else 0
void critic(Call& call) {
  const Network& net = call.network();
  each_run(call, [&](Index run, Threads& threads) {
    const Weights weights{call.argument(kParams, run)};
    const Samples samples = read_samples(call, run, kOwn + 1);
    Sequences rows = all_rows(call);
    Buffer<int32_t> chosen;
    if (const bool* wanted = call.argument<bool>(kOwn, run)) {
      const Index total = std::exchange(rows.range.end, 0);
      clear(call.result(0, run), total);
      rows.tiles = chosen.reserve(total);
      for (Index row = 0; row < total; ++row) {
        if (wanted[row]) chosen[rows.range.end++] = static_cast<int32_t>(row);
      }
    }
    const Range bodies{net.is_joint ? 0 : 1, net.bodies.size};
    infer(net, weights, samples, rows, bodies, threads, [&](const Pass& pass, const Chunk& chunk) {
      const Panel head = chunk.panel(net.panels.head);
      for (Index i = bodies.first; i < bodies.end; ++i) pass.forward(net.bodies[i]);
      forward_head(net.critic_head, weights, chunk, head);
      chunk.scatter(head, 1, call.result(0, run));
    });
  });
}

// (packed parameters, features, memory, mask, Gumbel noise, normal noise, encoders' inputs)
//     -> (discrete, continuous, log probability, memory)
void act(Call& call) {
  const Network& net = call.network();
  const bool critic_remembers = net.bodies.size > 1 && net.critic().memory.size;
  each_run(call, [&](Index run, Threads& threads) {
    const Weights weights{call.argument(kParams, run)};
    const Samples samples = read_samples(call, run, kOwn + 3);
    const bool* mask = call.argument<bool>(kOwn, run);
    const Range bodies{0, critic_remembers ? 2 : 1};
    infer(net, weights, samples, all_rows(call), bodies, threads, [&](const Pass& pass, const Chunk& chunk) {
      const ActionPanels panels(net.panels, chunk);
      const Panel log_prob = chunk.panel(net.panels.per_sample);
      pass.forward(net.actor());
      pass.store_memory(net.actor(), call.result(3, run));
      panels.fill(net, weights, chunk, mask);
      chunk.gather(call.argument(kOwn + 1, run), net.logits(), panels.noise);
      chunk.gather(call.argument(kOwn + 2, run), net.continuous(), panels.noise.from(net.logits()));
      for (Index row = 0; row < chunk.size; row += kLanes) {
        const Distribution distribution(net, weights, panels, mask, row);
        distribution.sample();
        log_prob.set(0, row, distribution.log_prob());
      }
      chunk.scatter(panels.discrete, net.branches.size, call.result<int32_t>(0, run));
      chunk.scatter(panels.continuous, net.continuous(), call.result(1, run));
      chunk.scatter(log_prob, 1, call.result(2, run));
      if (!critic_remembers) return;
      pass.forward(net.critic());
      pass.store_memory(net.critic(), call.result(3, run));
    });
  });
}

// The own arguments of `gradient`, which end at kTiles, and of `epochs`. The parameters are flat.
enum TrainArgument {
  kCoefficients = kOwn,
  kEnded,  // this and the other samples are [tiles, steps, block, ...], and the memory [tiles, block, ...]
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
  kMuonMatrices,  // [matrices, 3], and none for Adam alone
  kMuonConstants,
};

TrainBatch read_batch(const Call& call, Index run) {
  return {call.argument<bool>(kMask, run),  call.argument<int32_t>(kDiscrete, run),
          call.argument(kContinuous, run),  call.argument(kLogProb, run),
          call.argument(kAdvantage, run),   call.argument(kTarget, run),
          call.argument<bool>(kActive, run)};
}

Minibatch read_minibatch(const Call& call, Index run, Index number) {
  const Index tiles = call.length(kTiles, -1), steps = call.length(kLogProb, -2),
              block = call.length(kLogProb, -1);
  const Sequences sequences{
      {0, tiles * block}, steps, block, call.argument<int32_t>(kTiles, run) + number * tiles};
  const float* scalars = call.argument(kMinibatchScalars, run) + 3 * number;
  return {sequences, scalars[0], scalars[1], scalars[2]};
}

Hyperparams read_hyperparams(const Call& call, Index run) {
  Hyperparams c;
  std::memcpy(&c, call.argument(kCoefficients, run), sizeof c);
  return c;
}

// (arguments for one minibatch) -> (flat gradient, statistics, the gradients of a user's encoder's outputs)
void gradient(Call& call) {
  const Network& net = call.network();
  each_run(call, [&](Index run, Threads& threads) {
    Samples samples = read_samples(call, run, kTiles + 1);
    samples.ended = call.argument<bool>(kEnded, run);
    for (int i = 2; i < call.results(); ++i) samples.encoder_grads[i - 2] = call.result(i, run);
    const Minibatch minibatch = read_minibatch(call, run, 0);
    const Buffer<float> params(net.packed_size);
    ::pack(net, call.argument(kParams, run), params.data());
    Gradient gradient(net, samples, read_batch(call, run), minibatch.sequences, threads);
    gradient.compute(params.data(), minibatch.scalars(read_hyperparams(call, run)), minibatch.sequences);
    unpack(net, gradient.values(), call.result(0, run));
    copy(gradient.stats(), kStats, call.result(1, run));
  });
}

// (all arguments) -> (params, mu, nu, count, totals)
void epochs(Call& call) {
  const Network& net = call.network();
  each_run(call, [&](Index run, Threads& threads) {
    Samples samples = read_samples(call, run, kMuonConstants + 1);
    samples.ended = call.argument<bool>(kEnded, run);
    auto minibatch_at = [&](Index number) { return read_minibatch(call, run, number); };
    Gradient gradient(net, samples, read_batch(call, run), minibatch_at(0).sequences, threads);
    const auto update = [&](auto optimizer) {
      run_epochs(optimizer, gradient, read_hyperparams(call, run), call.length(kTiles, -2), minibatch_at,
                 threads, call.result(4, run));
      optimizer.copy_to(call.result(0, run), call.result(1, run), call.result(2, run),
                        call.result<int32_t>(3, run));
    };
    const float *params = call.argument(kParams, run), *mu = call.argument(kMu, run),
                *nu = call.argument(kNu, run);
    const int32_t count = *call.argument<int32_t>(kCount, run);
    if (const Index matrices = call.length(kMuonMatrices, -2)) {
      MuonConstants constants;
      std::memcpy(&constants, call.argument(kMuonConstants, run), sizeof constants);
      const auto* first = reinterpret_cast<const FlatMatrix*>(call.argument<int32_t>(kMuonMatrices, run));
      update(Muon(net, params, mu, nu, count, first, matrices, constants));
    } else {
      update(Adam(net, params, mu, nu, count));
    }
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
XLA_FFI_Error* ppo_jax_pack(XLA_FFI_CallFrame* frame) { return handle(frame, pack); }
XLA_FFI_Error* ppo_jax_actor(XLA_FFI_CallFrame* frame) { return handle(frame, actor); }
XLA_FFI_Error* ppo_jax_critic(XLA_FFI_CallFrame* frame) { return handle(frame, critic); }
XLA_FFI_Error* ppo_jax_act(XLA_FFI_CallFrame* frame) { return handle(frame, act); }
XLA_FFI_Error* ppo_jax_gradient(XLA_FFI_CallFrame* frame) { return handle(frame, gradient); }
XLA_FFI_Error* ppo_jax_epochs(XLA_FFI_CallFrame* frame) { return handle(frame, epochs); }
XLA_FFI_Error* ppo_jax_threefry(XLA_FFI_CallFrame* frame) { return handle(frame, hash); }
}
#pragma GCC visibility pop
