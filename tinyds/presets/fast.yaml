model:
  model_type: nanochat
  depth: 2
  max_position_embeddings: 1024
  init_overrides: {embed_tokens: 1.0, o_proj: 0, fc2: 0, lm_head: 0}
data:
  seq_len: 256
training:
  optim: muon
  learning_rate: 0.01
  embedding_lr_multiplier: 20
  weight_decay: 0
  global_batch_size: 4
  lr_scheduler_type: warmup_stable_decay
  warmup_steps: 0
  decay_steps: 0.5
