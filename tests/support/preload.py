"""Imported once by the server that ranks are forked from, so that each starts in a fraction of a second."""

import gc
import importlib

import torch
from transformers import AutoConfig, AutoModelForCausalLM

for name in (
    "tinyds.cli",
    "tinyds.engines.native",
    "tinyds.config.ds_config.validate",
    "tinyds.engines.zero.engine",
    "tinyds.planning.make",
    "tinyds.trainer.session",
    "tinyds.evaluation.saved_model",
    "tinyds.publish.export",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_ep_presets.registry",
):
    importlib.import_module(name)
torch.set_num_threads(1)  # a pool of threads would not survive the fork
for kind in ("llama", "gpt2"):
    tiny = AutoConfig.for_model(kind, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    AutoModelForCausalLM.from_config(tiny).generate(torch.ones(1, 1, dtype=torch.long), max_new_tokens=1)
gc.freeze()  # or each rank's first collection would copy every page
