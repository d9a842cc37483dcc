"""Sets `tune` against an exhaustive search from a poor start, and counts its claims of a gain from the best start.

    python benches/tune_search.py FILE.gguf

The exhaustive search is a `bench` of each mix of llama.cpp's settings, with its usual five repeats.
"""

import argparse
import functools
import itertools
import statistics
import time

import infer_prof
from infer_prof import host


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("-p", "--prompt-tokens", type=int, default=128)
    parser.add_argument("--searches", type=int, default=5, help="from the worst start (default: 5)")
    parser.add_argument("--reruns", type=int, default=20, help="from the best start (default: 20)")
    args = parser.parse_args()
    work, cores = {"prompt_tokens": args.prompt_tokens, "new_tokens": 8}, host.default_threads()

    def seconds(runtime: str, threads: int) -> float:
        return infer_prof.bench(args.model, runtime, threads=threads, **work).runs[0]["metrics"]["latency_s"]["median"]

    sizes = [size for size in (4, 32, 128, 512, 2048) if size < 4 * args.prompt_tokens]
    runtimes = [f"llama.cpp:batch_size={size},flash_attn={flash}" for size in sizes for flash in ("off", "on")]
    start_s = time.monotonic()
    times = {mix: seconds(*mix) for mix in itertools.product(runtimes, sorted({1, max(cores // 2, 1), cores}))}
    whole_s, worst, best = time.monotonic() - start_s, max(times, key=times.get), min(times, key=times.get)
    print(f"The exhaustive search of {len(times)} mixes took {whole_s:.0f} s, and found {best}.")

    # One pass over the mixes flatters its winner, so another mix meets it again, in turns.
    @functools.cache
    def against_best(mix: tuple[str, int]) -> float:
        return 1 if mix == best else statistics.median(seconds(*mix) / seconds(*best) for _ in range(3))

    for _ in range(args.searches):
        start_s = time.monotonic()
        tune = infer_prof.tune(args.model, worst[0], threads=worst[1], seconds=whole_s / 5, **work).data["tune"]
        share, found = (time.monotonic() - start_s) / whole_s, (tune["runtime"], tune["threads"])
        print(f"From {worst}, tune took {share:.0%} of that, and found {found}: {against_best(found) - 1:+.1%}.")

    reruns = [
        infer_prof.tune(args.model, best[0], threads=best[1], seconds=whole_s / 5, **work) for _ in range(args.reruns)
    ]
    claims = [tune for each in reruns if (tune := each.data["tune"])["speedup"]["value"] > 1]
    print(f"From the best start it claimed a gain in {len(claims)} of {args.reruns} runs.")


if __name__ == "__main__":
    main()
