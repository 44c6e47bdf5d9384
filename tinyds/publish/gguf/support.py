"""Whether a model converts to GGUF, and how exactly. This needs no weights, so `plan` can say it before training."""

from dataclasses import dataclass
from typing import Any

from tinyds.models.config import ModelConfig
from tinyds.publish.gguf import architecture, pipeline
from tinyds.tokenization.tokenizer import Tokenizer

OWN_CODE = "the model's code is your own, and llama.cpp runs only the architectures that are built into it"


@dataclass(frozen=True)
class GgufSupport:
    obstacles: list[str]  # any of which rules the file out
    approximations: list[architecture.Approximation]
    tokenizer_differences: list[str]
    rounding: str | None = None  # that llama.cpp adds, whatever the file's type
    changes_chats: bool = False  # whether the tokenizer's differences show in every conversation

    @classmethod
    def of(cls, config: ModelConfig, tokenizer: Tokenizer, is_own: bool = False) -> "GgufSupport":
        if is_own:
            return cls([OWN_CODE], [], [])
        scheme = pipeline.scheme_of(tokenizer)
        obstacles = [*architecture.obstacles_in(config), *scheme.obstacles]
        if obstacles:
            return cls(obstacles, [], [])
        return cls(
            obstacles=[],
            approximations=architecture.approximations_of(config),
            tokenizer_differences=scheme.differences,
            rounding=architecture.rounding_in(config),
            changes_chats=scheme.changes_chats and bool(tokenizer.chat_template),
        )

    @property
    def conversion(self) -> str:
        if self.obstacles:
            return "refused"
        return "inexact" if self.approximations or self.tokenizer_differences or self.rounding else "exact"

    @property
    def reasons(self) -> list[str]:
        """Why it is not exact, with the way out where there is one."""
        approximations = [f"{each.reason}. {each.advice}" for each in self.approximations]
        return [*self.obstacles, *approximations, *self.tokenizer_differences, *filter(None, [self.rounding])]

    def figures(self) -> dict[str, Any]:
        return {"conversion": self.conversion, "reasons": self.reasons}

    def facts(self) -> list[tuple[str, str]]:
        """The labelled lines that `plan` shows."""
        verdicts = {
            "exact": "converts exactly",
            "inexact": "converts, but not exactly",
            "refused": "cannot be converted",
        }
        if self.approximations or self.changes_chats:
            verdicts["inexact"] += ", and so only with --allow inexact-gguf"
        return [("GGUF", verdicts[self.conversion]), *(("", f"{reason}.") for reason in self.reasons)]
