"""Converts a SentencePiece model to a `tokenizers` pipeline that gives the same ids.

The conversion in `transformers` does not: it changes the ids of text with leading or repeated spaces.
"""

import re
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

# The values of two enums in sentencepiece_model.proto: a piece's type, and the model's.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_MARK = "▁"


def convert(model: bytes, lossless: bool = False) -> Tokenizer:
    """Convert a serialized model.

    With `lossless`, pieces hold real spaces, so that a literal ▁ survives where sentencepiece makes it a space.
    """
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    space = " " if lossless else _MARK
    for piece in proto.pieces:
        piece.piece = piece.piece.replace(_MARK, space)
    tokenizer = Tokenizer(_model(proto))
    if steps := _normalizers(proto.normalizer_spec, space):
        tokenizer.normalizer = normalizers.Sequence(steps)
    if splits := _splits(proto, space):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    decoding_steps: list[Any] = [] if lossless else [decoders.Replace(_MARK, " ")]
    decoding_steps += [decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        decoding_steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(decoding_steps)
    tokenizer.add_special_tokens([AddedToken(name, normalized=False) for name in _names(proto, _UNKNOWN, _CONTROL)])
    return tokenizer


def _names(proto: Any, *types: int) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type in types]


def _model(proto: Any) -> Any:
    trainer = proto.trainer_spec
    (unknown,) = _names(proto, _UNKNOWN)
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    if trainer.model_type == _UNIGRAM:
        # Scaled to whole numbers, scores survive JSON exactly, and so do the ties between them.
        scored = [(piece.piece, float(round(piece.score * 2**24))) for piece in proto.pieces]
        return models.Unigram(scored, ids[unknown], trainer.byte_fallback)
    if trainer.model_type != _BPE:
        raise ValueError("only BPE and unigram SentencePiece models are supported")
    # sentencepiece joins any two neighbours that spell a piece, the best score first. Among equal scores it takes
    # the leftmost, which keeps growing the same piece, so longer left halves go first.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _NORMAL}
    halves = [(name[:cut], name[cut:]) for name in scores for cut in range(1, len(name))]
    merges = [(left, right) for left, right in halves if left in scores and right in scores]
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    return models.BPE(
        ids,
        merges,
        unk_token=unknown,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=bool(_names(proto, _USER_DEFINED)),  # no merge leads to those; they are looked up whole
    )


def _normalizers(spec: Any, space: str) -> list[Any]:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(rf"\A +|[ {_MARK}]+\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(space))
    if space != " ":
        steps.append(normalizers.Replace(" ", space))
    return steps


def _splits(proto: Any, space: str) -> list[Any]:
    splits = []
    user_defined = sorted(_names(proto, _USER_DEFINED), key=len, reverse=True)
    if user_defined:
        splits.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, user_defined))), "isolated"))
    elif not any(space in name.lstrip(space) for name in _names(proto, _NORMAL)):
        # No piece spans two words, so encoding word by word gives the same ids, and lets the encoder cache them.
        splits.append(pre_tokenizers.Split(Regex(f"{space}*[^{space}]+|{space}+"), "isolated"))
    if proto.trainer_spec.model_type == _UNIGRAM and proto.trainer_spec.byte_fallback:
        # Unigram would match a byte piece's name as if it were text.
        splits.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    return splits
