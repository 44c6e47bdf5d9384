# The quickest way to a given loss, on a class of our own: see modeling_speedrun.py. Tuned at depth 2 on short runs.
# model.depth sets the size. planning/recipe.py scales the context, the batch and the optimizer to that, and
# to the run's length.
preset: speedrun  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  module: tinyds/presets/modeling_speedrun.py:Speedrun
  depth: 2
  rope_theta: 1000
data:
  seq_len: 256
training:
  optim: muon
  global_batch_size: 4
  learning_rate: 0.01
  matrix_lr_multiplier: 1.2
  embedding_lr_multiplier: 50
  lr_multipliers: {embed_bigrams.weight: 0.3, "*norm.*": 2, "*.tap": 4}
  muon_momentum: 0.8
  adam_beta1: 0.5
  adam_beta2: 0.99
  adam_epsilon: 3e-7
  weight_decay: 0
  embedding_weight_decay: 0
  max_grad_norm: 0.2
  lr_scheduler_type: warmup_stable_decay
  warmup_steps: 0
  decay_steps: 0.5
  min_lr_ratio: 0.05
