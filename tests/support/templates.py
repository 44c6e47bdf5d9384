"""The real chat templates that trl ships, each on a tokenizer of bytes that has the template's own tokens."""

import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "depth",
            "description": "Of a lake.",
            "parameters": {"type": "object", "properties": {"lake": {"type": "string", "description": "Its name."}}},
        },
    }
]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def call(arguments, name="depth"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tokenizer_with(name):
    template = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pipeline = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pipeline, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call)>", template))))
    tokenizer.chat_template = template
    return tokenizer
