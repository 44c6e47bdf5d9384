"""From flat settings to the arguments of a user's class, some of which may be configs that have to be built."""

import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic import BaseModel

from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.user_code import Factory, UserCode, by_keyword, parameters_of
from tinyds.models.config import converted

_CONFIG_NAMES = {"config", "cfg", "args"}
# What classes call the size of the vocabulary. All but the first are filled in only where they have no default.
_VOCABULARY_NAMES = (
    "vocab_size",
    "n_vocab",
    "vocabulary_size",
    "num_tokens",
    "n_tokens",
    "ntoken",
    "ntokens",
    "token_count",
)


class Constructor:
    """A setting goes to the argument of its name, and to the field of its name in any config among the arguments."""

    def __init__(self, code: UserCode) -> None:
        self._code = code
        self._parameters, self._takes_any = by_keyword(parameters_of(code.factory).values())
        self._configs = {
            name: kind for name, each in self._parameters.items() if (kind := _config_class(code.factory, each))
        }

    def _configs_for(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        """The configs to build: the first argument, those with no default, and those that have a stated field."""
        first, others = next(iter(self._parameters), None), stated.keys() - self._parameters.keys()
        return {
            name: kind
            for name, kind in self._configs.items()
            if name not in stated
            and (name == first or _is_required(self._parameters[name]) or others & _fields_of(kind)[0].keys())
        }

    def _settable(self, configs: Mapping[str, Any]) -> tuple[dict[str, inspect.Parameter], bool]:
        named = {name: each for name, each in self._parameters.items() if name not in configs}
        takes_any = self._takes_any
        for fields, takes_more in map(_fields_of, configs.values()):
            named |= fields
            takes_any |= takes_more
        return named, takes_any

    def among(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a training script's saved arguments that are the model's."""
        named, _ = self._settable(self._configs)
        return {name: value for name, value in saved.items() if name in named and name != "device"}

    def arguments(self, stated: Mapping[str, Any], vocab_size: int, may_grow: bool) -> dict[str, Any]:
        """Check the stated values, give them their declared types, and add the vocabulary's size and the device.

        A stated vocabulary that is too small is raised if it `may_grow`.
        """
        stated = dict(stated)
        for name in [name for name in self._configs if isinstance(stated.get(name), Mapping)]:
            if not isinstance(self._configs[name], _DictOf):  # which is taken as it is
                stated |= stated.pop(name)
        reference = self._code.reference
        named, takes_any = self._settable(self._configs_for(stated))
        arguments: dict[str, Any] = {}
        for name in named.keys() & _VOCABULARY_NAMES:
            if name == _VOCABULARY_NAMES[0] or _is_required(named[name]):
                arguments[name] = vocab_size
        if "device" in named and _is_required(named["device"]):
            arguments["device"] = "cpu"  # where every model is built, before it is moved

        for name, value in stated.items():
            if name not in named and not takes_any:
                known, _ = self._settable(self._configs)
                hint = did_you_mean(name, known) or f" It takes {', '.join(known) or 'none'}."
                if named.keys() & _CONFIG_NAMES:
                    hint = (
                        " If it is a field of the config, annotate that argument with its class, or write a function."
                    )
                raise UserError(f"model.{name} is not an argument of {reference}.{hint}")
            arguments[name] = converted(value, _type_of(named[name])) if name in named else value
            if may_grow and name in _VOCABULARY_NAMES and isinstance(arguments[name], int):
                arguments[name] = max(arguments[name], vocab_size)
        if missing := [name for name, each in named.items() if _is_required(each) and name not in arguments]:
            raise UserError(f"{reference} needs the argument {missing[0]}. Add model.{missing[0]}=VALUE.")
        return arguments

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        arguments = copy.deepcopy(dict(arguments))
        keywords = {name: value for name, value in arguments.items() if name in self._parameters}
        unplaced = arguments.keys() - keywords.keys()
        for config_name, kind in self._configs_for(arguments).items():
            fields, takes_any = _fields_of(kind)
            taken = {
                name: value for name, value in arguments.items() if name in fields or (takes_any and name in unplaced)
            }
            keywords[config_name] = kind(**taken)
            unplaced -= taken.keys()
        return self._code.factory(**keywords, **{name: arguments[name] for name in sorted(unplaced)})


class _DictOf:
    """Stands for the class of a config that is a plain dict, with the keys that the code reads."""

    def __init__(self, keys: Iterable[str]) -> None:
        fields = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in sorted(set(keys))]
        self.__signature__ = inspect.Signature(fields)

    def __call__(self, **fields: Any) -> dict[str, Any]:
        return fields


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty


def _fields_of(kind: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    return by_keyword(parameters_of(kind).values())


def _type_of(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return type(parameter.default) if type(parameter.default) in (int, float) else Any


def _is_a_config_class(kind: Any) -> bool:
    if not inspect.isclass(kind) or kind is BaseModel or kind.__name__ in ("PreTrainedConfig", "Namespace"):
        return False
    is_a_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or issubclass(kind, BaseModel)
    return is_a_record or kind.__name__.endswith(("Config", "Args"))


def _config_class(factory: Factory, parameter: inspect.Parameter) -> Any:
    """The class of an argument that is a config: as annotated, or else the one in its file whose fields it reads."""
    subscript = rf"""\b{parameter.name}(?:\[|\.get\()["']([A-Za-z_]\w*)["']"""
    if _is_required(parameter) and re.search(subscript, _source_of(factory)):
        return _DictOf(re.findall(subscript, _source_of(inspect.getmodule(factory))))
    if parameter.annotation is not parameter.empty:
        return next(filter(_is_a_config_class, (parameter.annotation, *get_args(parameter.annotation))), None)
    module = sys.modules.get(factory.__module__)
    classes = list(filter(_is_a_config_class, vars(module).values() if module else ()))
    namesake = f"{getattr(factory, '__name__', '')}Config"
    is_named_so = parameter.name in _CONFIG_NAMES
    if is_named_so and (found := [kind for kind in classes if kind.__name__ == namesake]):
        return found[0]
    if not (is_named_so or _is_required(parameter)):
        return None

    read = set(re.findall(rf"\b{parameter.name}\.(\w+)", _source_of(factory)))
    scores = {kind: len(read & _fields_of(kind)[0].keys()) for kind in classes}
    best = [kind for kind, score in scores.items() if score == max(scores.values()) and (score or is_named_so)]
    return best[0] if len(best) == 1 else None


def _source_of(factory: Any) -> str:
    try:
        return inspect.getsource(factory.__init__ if inspect.isclass(factory) else factory)
    except (OSError, TypeError):  # it was typed at a prompt, or is a partial
        return ""
