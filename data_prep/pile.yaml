# The Pile (EleutherAI) without its copyrighted subsets, under Pythia's tokenizer. Hundreds of GB: add --limit for less.
# Only the training split is read, since the Pile's own validation split is over a gigabyte.
sources: ["monology/pile-uncopyrighted@train"]
tokenizer: EleutherAI/pythia-70m
