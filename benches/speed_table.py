"""Sets the native engine against llama.cpp and torch on the same files, and prints the ratios as Markdown.

    python benches/speed_table.py --e2b E2B_FOLDER E2B-BF16.gguf

llama.cpp's own quantiser writes the Q8_0 and Q4_K_M files, beside the GGUF, and they are kept. Without --e2b only
SmolLM2 runs, which is downloaded. Each setting of a peer takes turns with the native engine in a run of its own, and a
row shows the setting that did best against it. It needs the extras `test` and `llama-cpp`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import infer_prof
from infer_prof.render.text import interval, number, percent
from infer_prof.reports import stats
from testbed import quantiser, smollm2

PHASES = ("prefill", "decode")
QUANTISED = ("q8_0", "q4_k_m")


class Row(NamedTuple):
    name: str
    gguf: Path
    new_tokens: int
    torch_folder: str | None = None


class Match(NamedTuple):
    peer: str
    ours: Any
    theirs: Any

    def ratio(self) -> Any:
        return stats.ratio(self.ours["samples"], self.theirs["samples"])


def quantised(gguf: Path, recipe: str) -> Path:
    path = gguf.with_suffix(f".{recipe}.gguf")
    if not path.exists():
        quantiser.quantise(gguf, path.with_suffix(".partial"), recipe).replace(path)
    return path


def rows(e2b: list[str] | None) -> Iterator[Row]:
    if e2b:
        folder, gguf = e2b[0], Path(e2b[1])
        yield Row("E2B bf16", gguf, 12, folder)
        yield from (Row(f"E2B {recipe.upper()}", quantised(gguf, recipe), 16) for recipe in QUANTISED)
    for recipe in ("f16", *QUANTISED):
        yield Row(f"SmolLM2 {recipe.upper()}", smollm2.gguf_file(smollm2.download(), recipe), 64)


def matches(row: Row, work: dict[str, Any]) -> dict[str, list[Match]]:
    peers = {f"llama.cpp, flash {state}": f"llama.cpp:flash_attn={state}" for state in ("on", "off")}
    if row.torch_folder:
        peers |= {f"torch {dtype}": f"torch:model={row.torch_folder},dtype={dtype}" for dtype in ("f32", "bf16")}
    found: dict[str, list[Match]] = {phase: [] for phase in PHASES}
    for peer, runtime in peers.items():
        # torch decodes several times slower than llama.cpp, so it is a peer in prefill alone.
        phases, new_tokens = (PHASES[:1], 1) if peer.startswith("torch") else (PHASES, row.new_tokens)
        report = infer_prof.bench(row.gguf, ["native", runtime], new_tokens=new_tokens, **work)
        for run in report.runs:
            if run["status"] != "ok":
                sys.exit(f"{row.name}: {run['label']} {run['status']}: {run['reason']}")
        if len({run["group"] for run in report.runs}) > 1:
            peer += " (no room to take turns)"
        for phase in phases:
            match = Match(peer, *(run["metrics"][f"{phase}_tok_s"] for run in report.runs))
            rates = f"{number(match.ours['median'])} against {number(match.theirs['median'])}"
            print(f"{row.name} {phase}, {peer}: {rates}", file=sys.stderr)
            found[phase].append(match)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--e2b", nargs=2, metavar=("FOLDER", "GGUF"))
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose name holds it, such as Q8_0")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--repeat", type=int, default=5)
    args = parser.parse_args()
    work = {"prompt_tokens": 512, "threads": args.threads, "repeat": args.repeat, "warmup": 1}

    print("| model | phase | tokens/s | best peer | its tokens/s | ratio (95% interval) | share of our floor |")
    print("|---|---|---:|---|---:|---|---:|")
    for row in rows(args.e2b):
        if args.only not in row.name:
            continue
        found = matches(row, work)
        profile = infer_prof.profile(row.gguf, new_tokens=row.new_tokens, **{**work, "repeat": 2})
        for phase in PHASES:
            best = min(found[phase], key=lambda match: match.ratio()["value"])
            ours, theirs, ratio = number(best.ours["median"]), number(best.theirs["median"]), best.ratio()
            shown = f"{number(ratio['value'])}× ({interval(ratio, number)})"
            share = percent((profile.runs[0]["phases"] or {})[phase]["efficiency"])
            print(f"| {row.name} | {phase} | {ours} | {best.peer} | {theirs} | {shown} | {share} |", flush=True)
    machine = infer_prof.machine(threads=args.threads).machine
    ceilings = f"{number(machine['read_gb_s'])} GB/s, {number(machine['f32_gflop_s'])} f32 GFLOP/s"
    print(f"\n{machine['cpu']}, {machine['isa']}, {args.threads} threads, {ceilings}; medians of {args.repeat}.")


if __name__ == "__main__":
    main()
