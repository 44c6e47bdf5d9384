# TinyLlama's shape and optimizer settings, for about 20 tokens a parameter. It has 1.1B with a 32,000-piece vocabulary.
preset: tinyllama-1.1b  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 22
  num_attention_heads: 32
  num_key_value_heads: 4
  max_position_embeddings: 2048
  rms_norm_eps: 1e-5
data:
  seq_len: 2048
training:
  max_tokens: 22e9
  global_batch_size: 1024
  learning_rate: 4e-4
  warmup_steps: 2000
  min_lr_ratio: 0.1
  eval_steps: 250
  save_steps: 250
  max_eval_tokens: 10e6
