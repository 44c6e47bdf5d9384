# A story model with ALiBi attention, whose last block reuses the matrices of its second.
preset: stories-alibi  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: mpt  # bloom and falcon round the ALiBi bias to the working precision; mpt keeps it in fp32
  hidden_size: 256
  num_hidden_layers: 4
  num_attention_heads: 8
  tied_layers: {3: 1}
data:
  seq_len: 512
training:
  global_batch_size: 32
  learning_rate: 1e-3
  torch_compile: true
  eval_steps: 250
  save_steps: 250
  sample_prompts: ["Once upon a time"]
