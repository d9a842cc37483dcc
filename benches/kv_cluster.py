"""Times one `kv` command without a cluster and on one-thread workers, and hashes the results of each.

python benches/kv_cluster.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from infer_prof.record import privacy

_WORK = (
    "--kv snapkv:keep=0.5 quant:bits=4 -n 16 -t 1 "
    "--task perplexity:length=256,scored=32,samples=16 needle:length=256,depth=20,70,samples=4"
)


def timed(model: str, flags: list[str]) -> tuple[float, list[Any]]:
    """The whole command's time, and each trial's sums, replies and fingerprints."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "infer_prof", "kv", model, "--json", "--journal", str(Path(folder, "journal"))]
        start_s = time.perf_counter()
        output = subprocess.run([*command, *_WORK.split(), *flags], stdout=subprocess.PIPE, check=True).stdout
        seconds = time.perf_counter() - start_s
    trials = json.loads(output)["kv"]["trials"]
    return seconds, [[trial["measures"][key] for key in ("text", "replies", "fingerprints")] for trial in trials]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2], help="0 runs without a cluster")
    args = parser.parse_args()

    print("| Workers | Seconds | Hash of the results |\n|---|--:|---|")
    for count in args.workers:
        seconds, outcomes = timed(args.model, ["--cluster", f"local:workers={count}"] if count else [])
        print(f"| {count} | {seconds:.1f} | {privacy.digest(outcomes)[:12]} |", flush=True)


if __name__ == "__main__":
    main()
