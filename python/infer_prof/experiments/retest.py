"""Writes the shell line that measures a run again, with something changed."""

import re
import shlex
from collections.abc import Sequence

from infer_prof import defaults
from infer_prof.reports.schema import ReportData, Run

_DEFAULTS = {"new_tokens": defaults.NEW_TOKENS, "depth": 0, "batch": 1}
_COPY_NUMBER = re.compile(r" #\d+$")
# What `privacy.scrub` left in place of the home folder and the user's name, which the shell knows.
_SCRUBBED = re.compile(r"((?<![^=])~(?=/)|(?<![A-Za-z0-9])USER(?![A-Za-z0-9]))")


def _quoted(word: str) -> str:
    if not re.search(r"(^|=)[/~.]", word):
        return shlex.quote(word)
    shell = {"~": '"$HOME"', "USER": '"$(id -un)"'}
    return "".join(shell.get(part) or shlex.quote(part) for part in _SCRUBBED.split(word) if part)


def runtime_of(run: Run) -> str | None:
    """What to give to -r. None for a scenario, which has a name in place of options."""
    label = _COPY_NUMBER.sub("", run["label"])
    return label if label == run["runtime"] or re.match(rf"{re.escape(run['runtime'])}:\w+=", label) else None


def without_policy(runtime: str) -> str:
    """A label has its KV policy last."""
    return re.sub(r"[:,]kv=.*", "", runtime)


def with_option(runtime: str, key: str, value: str) -> str:
    plain = without_policy(runtime)
    name, _, rest = plain.partition(":")
    kept = [item for item in re.split(r",(?=\w+=)", rest) if item and not item.startswith(f"{key}=")]
    policy = runtime[len(plain) + 1 :]
    return f"{name}:{','.join(filter(None, [*kept, f'{key}={value}', policy]))}"


def of_model(command: str, data: ReportData, run: Run, *flags: str) -> str:
    """A command that takes the run's model and no workload."""
    own = re.search(r"[:,]model=(.*?)(,\w+=|$)", runtime_of(run) or "")
    model = own[1] if own else data["settings"].get("model") or "MODEL"
    return " ".join(map(_quoted, ["infer-prof", command, f"./{model}" if model.startswith("-") else model, *flags]))


def line(command: str, data: ReportData, run: Run, runtimes: Sequence[str], **swept: int) -> str:
    """Each of `swept` is measured after the run's own value. A text prompt becomes its count of tokens."""
    asked, words = data["settings"], ["infer-prof", command]
    if model := asked.get("model"):
        words.append(f"./{model}" if model.startswith("-") else model)
    if list(runtimes) != ["native"]:
        words += [word for runtime in runtimes for word in ("-r", runtime)]
    for key in ("prompt_tokens", "new_tokens", "depth", "batch", "threads"):
        value = run["settings"][key]
        if key in swept or value != _DEFAULTS.get(key):
            words += [f"-{key[0]}", f"{value},{swept[key]}" if key in swept else str(value)]
    if asked["weights"]:
        words += ["--weights", asked["weights"]]
    if asked["random_weights"]:
        words.append("--random-weights")
    return " ".join(map(_quoted, words))
