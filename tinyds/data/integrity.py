"""Checks a packed folder's manifest and tokenizer against each other, and against what prep recorded."""

from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from tinyds.core.errors import first_line
from tinyds.core.files import inside, sha256_of
from tinyds.data.manifest import MANIFEST, TOKENIZER, Manifest, fingerprint_of
from tinyds.tokenization.files import TOKENIZER_CONFIG, TOKENIZER_JSON, read_fields, token_name

_CONFIG = f"{TOKENIZER}/{TOKENIZER_CONFIG}"


class Findings(NamedTuple):
    damage: list[str]
    warnings: list[str]


def check_metadata(folder: Path, manifest: Manifest) -> Findings:
    """Check everything but the shards. This costs the same for a corpus of any size, bar the manifest's length."""
    recorded = manifest.tokenizer_sha256
    damage = []
    warnings = []
    for name, sha256 in recorded.items():
        path = inside(folder, name)
        if not path.is_file():
            damage.append(f"{path} is missing")
        elif sha256_of(path) == sha256:
            continue
        elif name == _CONFIG and not manifest.checksum:  # only a manifest with a checksum rules out edits
            warnings.append(f"{path} has been edited since it was packed, and is used as it is now.")
        else:
            damage.append(f"{path} has changed since it was packed")
    for path in sorted((folder / TOKENIZER).rglob("[!.]*")):
        name = str(path.relative_to(folder))
        if inside(folder, name).is_file() and recorded and name not in recorded:
            warnings.append(f"{path} was not written by prep, and may change what the tokenizer does.")
    damage += _manifest_damage(folder / MANIFEST, manifest, by_prep=bool(recorded))
    if not (damage or manifest.checksum) and (folder / TOKENIZER / TOKENIZER_JSON).is_file():
        damage += _disagreements(folder, manifest)
    return Findings(damage, warnings)


def _manifest_damage(path: Path, manifest: Manifest, by_prep: bool) -> list[str]:
    """Check the manifest against itself. One that another program wrote may have any fingerprint."""
    damage = []
    for field, token_id in (("eos_id", manifest.eos_id), ("bos_id", manifest.bos_id)):
        if token_id is not None and not 0 <= token_id < manifest.vocab_size:
            damage.append(f"{path} gives {field} as {token_id}, outside its vocabulary of {manifest.vocab_size:,}")
    for name, split in manifest.splits.items():
        if split.tokens != sum(shard.tokens for shard in split.shards):
            damage.append(f"{path} gives its {name} split {split.tokens:,} tokens, which its shards do not add up to")
    fingerprint = fingerprint_of(manifest.splits, manifest.vocab_size, manifest.bos_id, manifest.eos_id)
    if by_prep and manifest.fingerprint != fingerprint:
        damage.append(f"{path} has changed: its eos_id, bos_id, vocab_size or shards do not match its fingerprint")
    elif manifest.checksum not in (None, manifest.own_checksum()):
        damage.append(f"{path} has changed since it was packed")
    return damage


def _disagreements(folder: Path, manifest: Manifest) -> list[str]:
    """Compare the tokenizer's own size and EOS with the manifest's, where no checksum ties the two together."""
    path = inside(folder, TOKENIZER)
    try:
        ids = Tokenizer.from_file(str(path / TOKENIZER_JSON)).get_vocab()
        eos_token = token_name(read_fields(path / TOKENIZER_CONFIG).get("eos_token"))
    except Exception as error:  # `tokenizers` raises nothing more specific
        return [f"{path} cannot be opened ({first_line(error)})"]
    size = max(ids.values(), default=-1) + 1
    if size != manifest.vocab_size:
        return [f"{path} has {size:,} ids, but {folder / MANIFEST} gives vocab_size as {manifest.vocab_size:,}"]
    if eos_token and ids.get(eos_token) != manifest.eos_id:
        return [f"the EOS of {path} is {eos_token}, but {folder / MANIFEST} gives eos_id as {manifest.eos_id}"]
    return []
