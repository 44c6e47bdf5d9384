# A post-norm TinyStories model for two T4s. Pack its data with: tinyds prep --recipe tinystories --limit 100000
preset: tinystories-t4  # in a copy of this file, the values that you leave alone still count as the preset's
model:
  model_type: opt  # with these settings, a post-norm nn.TransformerEncoder language model
  do_layer_norm_before: false
  activation: gelu
  hidden_size: 128
  ffn_dim: 512
  num_hidden_layers: 4
  num_attention_heads: 4
  max_position_embeddings: 512
  tie_word_embeddings: true
training:
  precision: fp16
  global_batch_size: 32
  learning_rate: 1e-3
  eval_steps: 250
  save_steps: 250
  sample_prompts: ["Once upon a time"]
