# Tunes model.pretrained on pairs that `tinyds prep --preferences` has packed.
# planning/recipe.py raises the batch for more data, and lowers the learning rate for a wider model.
preset: dpo  # in a copy of this file, the values that you leave alone still count as the preset's
loss:
  type: dpo
training:
  num_train_epochs: 1
  global_batch_size: 4  # blocks, each of several pairs
  learning_rate: 1e-4  # at a width of 128
  weight_decay: 0
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  min_lr_ratio: 0.1
  sample_prompts: ["What is the capital of France?"]
