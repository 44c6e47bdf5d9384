# FineWeb-Edu (Hugging Face; ODC-By): the 10-billion-token sample, about 20 GB once packed. Add --limit for less.
sources: ["HuggingFaceFW/fineweb-edu:sample-10BT"]
tokenizer: gpt2
