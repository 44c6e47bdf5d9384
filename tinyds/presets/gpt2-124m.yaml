# GPT-2 small, with the optimizer settings published for GPT-3 small. For data packed with the gpt2 tokenizer.
preset: gpt2-124m  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: gpt2
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_positions: 1024
  activation: gelu_pytorch_tanh  # GPT-2's own function, as one kernel
  attn_pdrop: 0.0
  embd_pdrop: 0.0
  resid_pdrop: 0.0
training:
  max_tokens: 10e9
  global_batch_size: 512
  learning_rate: 6e-4
  warmup_steps: 700
  min_lr_ratio: 0.1
  eval_steps: 500
  save_steps: 500
  max_eval_tokens: 10e6
