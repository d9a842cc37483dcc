"""A command's arguments are the fields of a dataclass. The `Flag` in a field's annotation makes it a flag too.

Nothing here imports a library, so that `--help` is quick.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

from infer_prof import defaults, options
from infer_prof.errors import InferProfError

if TYPE_CHECKING:
    from infer_prof.engine.model import Model

Progress: TypeAlias = Callable[[str], object]
"""Called with a short line of text whenever a new step starts, and never while the clock runs."""
PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = "PathLike | Model"
Sweep: TypeAlias = int | Sequence[int] | None
Names: TypeAlias = str | Iterable[str] | None


@dataclass(frozen=True)
class Flag:
    metavar: str
    """Empty for a switch."""
    help: str
    names: str = ""
    """Its spellings. Unless a long one is among them, the field's name is that."""
    within: tuple[int, int] | None = None
    """The range of a whole number."""
    check: Callable[[str, Any], object] | None = None
    """Takes the setting's name and any other value, and returns it clean."""
    parse: Callable[[str], object] = str
    takes: Literal["position", "positions", "one", "last", "commas", "repeats", "words"] = "one"
    """`one` refuses a second value, where `last` drops the first. The three after those make a list."""

    def checked(self, name: str, value: object) -> object:
        name = name.replace("_", " ").capitalize()
        if self.within and self.takes == "commas":
            each = options.listed(value) or [value]
            return list(dict.fromkeys(options.whole(name, item, *self.within) for item in each))
        if self.within:
            return options.whole(name, value, *self.within)
        return self.check(name, value) if self.check else value if self.metavar else bool(value)


@dataclass(kw_only=True)
class Arguments:
    """A subclass's docstring is the command's help. An argument that is None has its default."""

    examples: ClassVar[tuple[str, ...]]
    needs_model: ClassVar[tuple[str, ...]] = ()
    needs_no_model: ClassVar[tuple[str, ...]] = ()
    """For a command with two modes: the fields that belong to only one."""

    progress: Progress | None = None

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {field.name: flag for field in fields(cls) for flag in getattr(field.type, "__metadata__", ())}


def path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InferProfError(f"{name} must be the path of a file, not {type(value).__name__}.")
    return str(os.fspath(value))


def _prompt(_: str, text: object) -> str:
    if not isinstance(text, str):
        raise InferProfError(f"The prompt must be text, not {type(text).__name__}. For a length, give prompt_tokens.")
    if not text.strip():
        raise InferProfError("The prompt is empty. Give some text, or a token count with -p.")
    if not options.is_unicode(text):
        raise InferProfError("The prompt is not valid Unicode. Give it in UTF-8.")
    return text


def require_one_prompt(text: str | None, prompt_tokens: object) -> None:
    if text is not None and prompt_tokens is not None:
        raise InferProfError("Both a prompt and a number of prompt tokens (-p) are given. Give one of them.")


TOKENS, REPEATS, _THREADS = (1, defaults.MAX_TOKENS), (1, defaults.MAX_REPEAT), (1, defaults.MAX_THREADS)
_TYPES = ", ".join(defaults.WEIGHT_TYPES)
_MODEL = Flag("MODEL", "a hub id or URL (id@revision), a folder, a .gguf file or ollama:NAME", takes="position")
_THREADS_HELP = "threads (default: the physical cores that this process may use; a peer keeps its own default)"
DEVICE_HELP = 'a name such as "RTX 4090", a saved machine report, or cuda:bandwidth_gb_s=N,... (default: this machine)'

NamedModel = Annotated["ModelLike", _MODEL]
Models = Annotated["ModelLike | Sequence[PathLike] | None", replace(_MODEL, takes="positions")]
OptionalModel = Annotated["ModelLike | None", _MODEL]
Threads = Annotated[int | None, Flag("N", _THREADS_HELP, "-t", _THREADS)]
ThreadSweep = Annotated[Sweep, Flag("N,...", _THREADS_HELP, "-t", _THREADS, takes="commas")]
PromptTokens = Annotated[int | None, Flag("N", f"prompt tokens (default: {defaults.PROMPT_TOKENS})", "-p", TOKENS)]
NewTokens = Annotated[int, Flag("N", "tokens to generate", "-n", TOKENS)]
Depth = Annotated[int, Flag("N", "tokens that are in the cache before the prompt", "-d", (0, defaults.MAX_TOKENS))]
Warmup = Annotated[int, Flag("N", "untimed runs before the timed ones", "", (0, defaults.MAX_REPEAT), takes="last")]
Prompt = Annotated[str | None, Flag("TEXT", "your own text, in place of the default prompt", check=_prompt)]
KeepPrompt = Annotated[bool, Flag("", "put the prompt's text in the report, not only its hash")]
Weights = Annotated[str | None, Flag("TYPE", f"convert at load: {_TYPES}", check=options.weight_type)]
WeightSweep = Annotated[
    Names, Flag("TYPE,...", f"convert to each of: {_TYPES}", check=options.weight_types, takes="repeats")
]
RandomWeights = Annotated[bool, Flag("", "need only the model's config")]
Seed = Annotated[int, Flag("N", "for random weights and tokens", within=(0, defaults.MAX_SEED))]
Resume = Annotated[bool, Flag("", "go on from the samples that the same command has saved")]
Journal = Annotated[PathLike | None, Flag("FILE", "save samples here (default: in ~/.cache/infer-prof)", check=path)]
