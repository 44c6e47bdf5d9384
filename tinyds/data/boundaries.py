"""Finds what separates a corpus's documents, for `data.mask_documents`. Ids packed elsewhere may have no EOS."""

from tinyds.data.packed import Corpus, PackedFolder
from tinyds.tokenization.tokenizer import Tokenizer

_SAMPLED_TOKENS = 1 << 20


def document_start_id(corpus: Corpus, tokenizer: Tokenizer) -> int | None:
    """The BOS, if it marks where documents start.

    One that the tokenizer does not add counts only where it stands in for the EOS: a chat model's may open each turn.
    """
    manifest = corpus.primary.manifest
    bos_id = tokenizer.bos_token_id if manifest.bos_id is None else manifest.bos_id
    if bos_id in (None, manifest.eos_id):
        return None
    if manifest.bos_id is not None:
        return bos_id
    texts = (stream for stream in corpus.streams("train").values() if not stream.folder.is_chat)
    samples = (stream.read(0, _SAMPLED_TOKENS) for stream in texts)
    # The last token is left out, because prep may have ended the stream with an EOS.
    return bos_id if any(bos_id in ids[1:] and manifest.eos_id not in ids[:-1] for ids in samples) else None


def undivided_folders(corpus: Corpus, start_id: int | None) -> list[PackedFolder]:
    """The folders in which nothing separates the documents."""
    found = []
    for stream in corpus.train:
        manifest = stream.folder.manifest
        if stream.folder.is_chat or manifest.splits["train"].documents > 1:
            continue
        ids = stream.read(0, _SAMPLED_TOKENS)
        if manifest.eos_id not in ids[:-1] and (start_id is None or start_id not in ids[1:]):
            found.append(stream.folder)
    return found
