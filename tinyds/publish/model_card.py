"""The model card. Whatever came from a user stands in a code block, so it stays text, and no path is given."""

import re
from pathlib import Path
from typing import Any

from tinyds.config.reading import to_yaml
from tinyds.core.formatting import verbatim
from tinyds.models.own.saved import ModuleRecord
from tinyds.runs.checkpoint import STATE, Checkpoint
from tinyds.runs.locate import divergence_behind, lineage_behind, run_of
from tinyds.tokenization.tokenizer import tokenizer_config, tokenizer_folder

_FRONT_MATTER = "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- tinyds\n---"
_USAGE = """```python
from transformers import pipeline

print(pipeline("text-generation", "PATH_OR_REPOSITORY")("Once upon a time")[0]["generated_text"])
```"""
_CHAT_USAGE = """```python
from transformers import pipeline

messages = [{"role": "user", "content": "What is the capital of France?"}]
print(pipeline("text-generation", "PATH_OR_REPOSITORY")(messages)[0]["generated_text"][-1]["content"])
```"""
_ADAPTER_USAGE = """```python
from peft import PeftModel

model = PeftModel.from_pretrained(base_model, "PATH_OR_REPOSITORY")
```"""
_LEFT_OUT = ("training.output_dir", "training.push_to_hub", "training.hub_model_id", "training.hub_private_repo")
_NAMES_A_MODEL = ("pretrained", "config", "tokenizer_name", "teacher", "reference")  # a path, or a name on the Hub
_NAMES_A_PATH = ("path", "eval_path", "data", "eval_tasks", "module", "checkpoint", "resume_from_checkpoint")
_SPLITS = {"train": "training", "eval": "validation", "test": "test"}
_FIGURES = {"loss": ".4f", "perplexity": ",.2f", "bits_per_byte": ".4f", "tokens": ",.0f"}


def model_card(
    title: str, sources: list[str], module: ModuleRecord | None = None, brings_its_class: bool = False
) -> str:
    """The card of one model, or of the mean of several checkpoints.

    `module` is the record of a user's own code. transformers opens that only if the folder `brings_its_class`.
    """
    source = sources[-1]
    module = None if brings_its_class else module
    heading = re.sub(r"[^\w ,]", "", title)  # a config.json can name its class anything
    front_matter = _FRONT_MATTER.replace("transformers", "pytorch") if module else _FRONT_MATTER
    parts = [front_matter, f"# {heading}", "A causal language model, exported by tinyds."]
    if divergence := divergence_behind(source):
        parts.append(f"**Its training diverged at step {divergence.step:,}, and this model is from after that.**")
    chats = "chat_template" in tokenizer_config(tokenizer_folder(source))
    usage = _CHAT_USAGE if chats else _USAGE
    if brings_its_class:
        usage = usage.replace('REPOSITORY"', 'REPOSITORY", trust_remote_code=True')
    parts += _own_usage(module) if module else [usage]
    if len(sources) > 1:
        steps = ", ".join(f"{Checkpoint(Path(each)).state().progress.step}" for each in sources)
        parts.append(f"Its weights are the mean of those at steps {steps}. The results below are of the last alone.")
    return "\n\n".join([*parts, *_history(source)]) + "\n"


def adapter_card(source: str) -> str:
    parts = [_FRONT_MATTER.replace("transformers", "peft"), "# A LoRA adapter", "Exported by tinyds.", _ADAPTER_USAGE]
    return "\n\n".join([*parts, *_history(source)]) + "\n"


def _history(source: str) -> list[str]:
    """The results, the settings and the lineage, if tinyds trained the model."""
    parts = []
    if (Path(source) / STATE).is_file():
        state = Checkpoint(Path(source)).state()
        step = state.progress.step
        if run := run_of(source):
            run.with_results(state.progress)
        results = {"train": {"loss": state.progress.loss}, "eval": {"loss": state.progress.eval_losses.get(step)}}
        parts += _training_sections(step, results, state.settings)
        parts += _lineage(state.settings, lineage_behind(source))
    elif run := run_of(source):
        results = {kind: run.results(kind) for kind in _SPLITS}
        parts += _training_sections(run.finished_at() or 0, results, run.settings())
        parts += _lineage(run.settings(), lineage_behind(source))
    return parts + _removed(source)


def _removed(source: str) -> list[str]:
    """How many documents prep removed from each source, and why. Their text and their places stay private."""
    run = run_of(source)
    record = run.data_record() if run else None
    if record is None or not any(record.removed):
        return []
    paths = [record.path] if isinstance(record.path, str) else record.path
    counts = [{_name_of(path): removed} for path, removed in zip(paths, record.removed, strict=True) if removed]
    return ["## Data", "This many documents were removed before training, by the reason.", verbatim(to_yaml(counts))]


def _own_usage(module: ModuleRecord) -> list[str]:
    description = to_yaml(_without_paths({"model": module.reference, "arguments": module.arguments}))
    advice = "Build it from its source, and give `load_state_dict` the tensors in `model.safetensors`."
    return [advice, verbatim(description)]


def _lineage(settings: dict[str, Any], ancestors: list[dict[str, Any]]) -> list[str]:
    """The weights that training began with, and each checkpoint that was branched from, oldest first."""
    stages = [{"pretrained": settings["model.pretrained"]}] if settings.get("model.pretrained") else []
    stages += ancestors
    introduction = "Before the settings above applied, the model went through these stages, oldest first."
    return ["## Lineage", introduction, verbatim(to_yaml(_without_paths(stages)))] if stages else []


def _training_sections(step: int, results: dict[str, dict[str, Any]], settings: dict[str, Any]) -> list[str]:
    rows = ["| Split | Loss | Perplexity | Bits per byte | Tokens |", "|---|---|---|---|---|"]
    for kind, figures in results.items():
        cells = [f"{figures[name]:{form}}" if figures.get(name) else "" for name, form in _FIGURES.items()]
        if any(cells):
            rows.append(f"| {_SPLITS[kind]} | {' | '.join(cells)} |")
    with_values = {
        key: value for key, value in settings.items() if value not in (None, {}, []) and key not in _LEFT_OUT
    }
    if not settings.get("lora.rank"):
        with_values = {key: value for key, value in with_values.items() if not key.startswith("lora.")}
    return [
        f"## Results at step {step:,}",
        "\n".join(rows),
        "## Settings",
        verbatim(to_yaml(_without_paths(with_values))),
    ]


def _without_paths(value: Any, setting: str = "") -> Any:
    """Cut each path or URL down to its name. The rest would tell strangers of the user's machine and buckets."""
    name = setting.rpartition(".")[2]
    if isinstance(value, list):
        return [_without_paths(item, setting) for item in value]
    if isinstance(value, dict) and name in _NAMES_A_PATH:  # a mixture, whose folders may have the same name
        return [{_name_of(path): weight} for path, weight in value.items()]
    if isinstance(value, dict):
        return {key: _without_paths(item, str(key)) for key, item in value.items()}
    if not isinstance(value, str) or name == "sample_prompts":
        return value
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", value) and not Path(value).exists()
    is_path = ".py:" in value or name in _NAMES_A_PATH or (name in _NAMES_A_MODEL and not is_hub_name)
    return _name_of(value) if is_path or re.match(r"[/~]|\.\.?/|\w+://", value) else value


def _name_of(path: str) -> str:
    """A path's last part. A checkpoint and a final model keep their run's name."""
    return re.sub(r"^.*?([^/]+(/final|/checkpoints/step-\d+)?)/*$", r"\1", path)
