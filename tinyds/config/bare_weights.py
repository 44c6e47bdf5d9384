"""Tells weights that come with a model's config from bare ones, which the settings must describe."""

from pathlib import Path

from tinyds.config.reading import read_mapping

_MARKS_OF_A_MODEL = {"architectures", "transformers_version"}  # a project may have a config.json for anything


def is_weights_file(name: str | Path) -> bool:
    """Whether this names one file of a model's weights, and not a folder or a Hub repository."""
    path = Path(name).expanduser()
    return path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".safetensors") and not path.is_dir()


def folder_of_weights(name: str) -> str:
    return str(Path(name).parent) if is_weights_file(name) else name


def has_config(name: str) -> bool:
    """False for bare weights. A config.json beside a file of weights counts if it is a model's, as in an export."""
    path = Path(folder_of_weights(name)).expanduser()
    if not is_weights_file(name):
        return not (path / "model.safetensors").is_file() or (path / "config.json").is_file()
    return (path / "config.json").is_file() and bool(read_mapping(path / "config.json").keys() & _MARKS_OF_A_MODEL)
