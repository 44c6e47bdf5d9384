# TinyStories (Eldan and Li; CDLA-Sharing-1.0): about 2 GB of simple stories, with its own validation split.
# Its words are few, so a small vocabulary leaves a small model's parameters to its layers.
sources: [roneneldan/TinyStories]
tokenizer: spm:4096
