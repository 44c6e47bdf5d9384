# Tunes model.pretrained on conversations that `tinyds prep --chat` has packed.
# planning/recipe.py fits the batch, the passes and the learning rate to the data and the model.
preset: chat  # in a copy of this file, the values that you leave alone still count as the preset's
training:
  num_train_epochs: 3
  global_batch_size: 4  # blocks, each of several conversations
  learning_rate: 4e-3  # at a width of 128
  weight_decay: 0
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  min_lr_ratio: 0.1
  sample_prompts: ["What is the capital of France?"]
