# A Llama of 15M parameters with a 32,000-piece vocabulary.
preset: llama-15m  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: llama
  hidden_size: 288
  intermediate_size: 768
  num_hidden_layers: 6
  num_attention_heads: 6
  max_position_embeddings: 1024
  tie_word_embeddings: true
training:
  learning_rate: 1e-3
  global_batch_size: 32
  eval_steps: 500
  save_steps: 500
