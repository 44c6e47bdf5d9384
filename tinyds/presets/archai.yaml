# Trains a GPT-2 from an Archai Pareto file, given as model.config=FILE. The shape here is that of the smallest.
preset: archai  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: gpt2
  n_embd: 128
  n_inner: 768
  n_layer: 4
  n_head: 4
  n_positions: 1024
  attn_pdrop: 0.0
training:
  max_steps: 30000
  global_batch_size: 64
  learning_rate: 6e-4
  adam_beta1: 0.9
  adam_beta2: 0.95
  weight_decay: 0.1
  lr_scheduler_type: cosine
  warmup_steps: 150
  eval_steps: 1000
  save_steps: 1000
