"""Reports for the tests of the output formats, each made once."""

import copy
from functools import cache
from pathlib import Path

import infer_prof

from support.scripted import scripted

_FOLDER = Path(__file__).parents[1] / "saved"
SAVED = sorted(_FOLDER.glob("*.json"))

AWKWARD = (
    '=1+1 </script><img src=x onerror="alert(1)"><!-- <b>b</b> &amp; [a](x.html) ![i](x.png) **b** _i_ ~~s~~ `c` a|b '
    "\\| $x$ {{ 7*7 }} %{x} [red]r[/red] @octocat #12 :smile: www.example.com \x1b[31m\n# h\u202e\ud800"
)
SPELT_OUT = AWKWARD.partition("\x1b")[0] + r"\x1b[31m\n# h\u202e\ud800"


def profiled():
    """`gemma` on the real engine, with a tiny model."""
    return infer_prof.Report.load(_FOLDER / "gemma.json")


@cache
def compared():
    """Two runtimes that count no work and time unlike components, with no decode step."""
    laps = {
        "split": ((0, "ffn_gate_up", 0.5, *[None] * 4), (0, "ffn_act", 0.25, *[None] * 4)),
        "whole": ((None, "lm_head", 0.5, *[None] * 4),),
    }
    runtimes = [scripted(name, in_process=True, device="cuda", slowdown=1.0, laps=laps[name]) for name in laps]
    return infer_prof.profile(None, runtimes, prompt_tokens=8, new_tokens=1, repeat=1, threads=1)


@cache
def swept():
    """Known times: `slow` takes 0.5 s to its first token, then 0.1 s a token; `fast` is a server that sends pairs."""
    runtimes = [
        scripted("slow", in_process=True),
        scripted("fast", in_process=True, server=True, ttft_s=(0.25,), tpot_s=0.05, tokens_a_chunk=2),
        scripted("absent", in_process=True, fault="unavailable"),
    ]
    return infer_prof.bench(None, runtimes, prompt_tokens=[64, 8], new_tokens=5, repeat=3, threads=1)


def awkward(report):
    """A copy with `AWKWARD` wherever text comes from outside."""
    data = copy.deepcopy(report.data)
    data["model"]["name"] = data["settings"]["prompt"] = AWKWARD
    data["warnings"].append({"code": "noisy", "message": AWKWARD, "run": None})
    data["prediction"].update(prompt="Say ", continuation=AWKWARD)
    data["prediction"]["top"] = [{"id": 1, "token": AWKWARD, "probability": 0.5}]
    data["runs"][0].update(label=AWKWARD, runtime=AWKWARD)
    for finding in data.get("findings", []):
        finding["command"] = AWKWARD
    return infer_prof.Report(data)
