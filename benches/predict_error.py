"""Measures how far `predict` is off on this machine, in speed and in peak memory.

    python benches/predict_error.py FOLDER [--depth 4096]

Three families in three weight types, on native and llama.cpp, at depth 0 and deeper. The files have real layers with
random weights, and are written to FOLDER and kept. No calibration runs on them.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import infer_prof
import numpy as np
from families import model_file

_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
_SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49_152, "max_position_embeddings": 8192}
_QWEN3_5 = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8, "vocab_size": 65_536}
_QWEN3_5 |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
MODELS = {
    "smollm2-135m": ("llama", _SMOLLM2 | {"tie_word_embeddings": True}),
    "qwen3.5-0.8b-cut": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3-30b-a3b-cut": (
        "qwen3_moe",
        {"num_hidden_layers": 2, "vocab_size": 6400, "head_dim": 128, "num_experts": 64},
    ),
}
TYPES, RUNTIMES = ("F16", "Q8_0", "Q4_0"), ("native", "llama.cpp")


def measured(path: Path, runtime: str, depth: int, repeat: int) -> dict[str, float]:
    """In a fresh process, as a user's would be. Filling the cache warms a deep run up."""
    flags = [
        "-r",
        runtime,
        "-d",
        depth,
        "-n",
        32,
        "--repeat",
        1 if depth and runtime != "native" else repeat,
        "--warmup",
        int(not depth),
    ]
    command = [sys.executable, "-m", "infer_prof", "bench", path, *flags, "--json"]
    (run,) = json.loads(subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL))["runs"]
    rates = {name: run["metrics"][f"{name}_tok_s"]["median"] for name in ("prefill", "decode")}
    return rates | {"memory": run["peak_memory_bytes"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    errors: dict[tuple[str, str], list[float]] = {}
    inside = []
    print("| model | runtime | depth | prefill | decode | memory |\n|---|---|--:|--:|--:|--:|")
    for name, kind in itertools.product(args.models, TYPES):
        path = model_file(args.folder / f"{name}.{kind}.gguf", *MODELS[name], kind)
        for runtime, depth in itertools.product(RUNTIMES, (0, args.depth)):
            (predicted,) = infer_prof.predict(path, runtime, depth=depth, new_tokens=32).data["predictions"]
            real, row = measured(path, runtime, depth, args.repeat), []
            for figure, value in real.items():
                own = predicted.get(f"{figure}_tok_s") or {"value": predicted["memory_bytes"]["total"]}
                inside += [own["low"] <= value <= own["high"]] if "low" in own else []
                row.append(own["value"] / value - 1)
                errors.setdefault((runtime, figure), []).append(abs(row[-1]))
            print(f"| {path.stem} | {runtime} | {depth} |", " | ".join(f"{each:+.0%}" for each in row), "|", flush=True)
    print("\n| runtime | figure | median error | 90th percentile | worst |\n|---|---|--:|--:|--:|")
    speeds = [error for (_, figure), each in errors.items() if figure != "memory" for error in each]
    for (runtime, figure), each in (errors | {("both", "speed"): speeds}).items():
        shares = statistics.median(each), np.percentile(each, 90), max(each)
        print(f"| {runtime} | {figure} |", " | ".join(f"{share:.0%}" for share in shares), "|")
    print(f"\n{sum(inside)} of {len(inside)} rates lie in their range.")


if __name__ == "__main__":
    main()
