"""PPO as pure functions, which touch no file, clock or thread.

Start at `PPO.iterate` in `ppo.py`. An iteration has four steps:

1. Collect: `rollout.collect` steps the envs with the current policy. `faults.py` takes out the steps at
   which an env failed, and `turns.py` those at which a player waited.
2. Annotate: one scan in `metrics.py` adds up the running returns, for the reward normalizer and for the log.
   Reward signals join the env's reward, and `Learner.annotate` moves the normalizers and adds values and
   advantages. `groups/` corrects those by what an agent's group sees, does and earns.
3. Update: `Learner.update` shuffles the batch, and `epochs.run_epochs` takes an optimizer step on the
   gradient of `losses.loss` for each minibatch. An update that is not finite is undone.
4. Record: `metrics.py` makes a row of the log.

A feature enters as an `IterationHook`, an `Annotator`, an `AuxLoss` or an optimizer. A `Backend` computes the
same numbers faster.
"""
