"""From a conversation, through the chat template, to tokens that are marked as scored or not."""
