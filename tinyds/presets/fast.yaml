# The quickest way to a given loss on a stock class, which converts to GGUF. Tuned at depth 2 on short runs.
# model.depth sets the size. planning/recipe.py scales the context, the batch and the optimizer to that, and
# to the run's length.
preset: fast  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: nanochat
  depth: 2
  max_position_embeddings: 1024  # at most; it becomes data.seq_len
  final_logit_softcapping: null  # which llama.cpp would leave out
  rope_theta: 1000
  init_overrides: {embed_tokens: 0.3, o_proj: 0, fc2: 0, lm_head: 0}  # each block starts as the identity
data:
  seq_len: 256
training:
  optim: muon
  global_batch_size: 4
  learning_rate: 0.01
  matrix_lr_multiplier: 1.5
  embedding_lr_multiplier: 40
  muon_momentum: 0.8
  adam_beta1: 0.6
  adam_beta2: 0.999
  adam_epsilon: 1e-5  # which slows the head's rows for rare tokens
  weight_decay: 0
  embedding_weight_decay: 0
  max_grad_norm: 0.2
  lr_scheduler_type: warmup_stable_decay
  warmup_steps: 0
  decay_steps: 0.5
  min_lr_ratio: 0.05
