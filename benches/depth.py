"""Shows how a decode step grows with the KV cache, beside the time that reading the cache alone would take.

python benches/depth.py E2B.q4_k_m.gguf
"""

import argparse
import random
import statistics

import infer_prof
from infer_prof.render.text import duration, number, size

STEPS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--depths", type=int, nargs="+", default=[512, 2048, 8192, 16384])
    args = parser.parse_args()
    model = infer_prof.load(args.model)
    read_gb_s = infer_prof.machine(threads=model.threads).machine["read_gb_s"]
    # One cache grows through all depths, where `profile -d` would fill a new one for every request.
    decoder, position = model._engine.decoder(), 0

    print(f"| depth | step | attention | KV read | at {number(read_gb_s)} GB/s | GB/s | GFLOP/s |")
    print("|---:|---:|---:|---:|---:|---:|---:|")
    for depth in sorted(args.depths):
        decoder.record = False
        decoder.prefill([random.choices(range(model.vocab_size), k=depth - position)])
        decoder.record, position = True, depth + STEPS
        for _ in range(STEPS):
            decoder.step()
        steps = decoder.take_laps()
        attention = [[lap for lap in laps if lap["component"] == "attention"] for laps in steps]
        step_s, attention_s = (
            statistics.median(sum(lap["seconds"] for lap in laps) for laps in each) for each in (steps, attention)
        )
        kv_bytes = sum(lap["bytes"] - lap["activation_bytes"] for lap in attention[STEPS // 2])
        flops = sum(lap["flops"] for lap in attention[STEPS // 2])
        times = [duration(step_s), duration(attention_s), size(kv_bytes), duration(kv_bytes / read_gb_s / 1e9)]
        rates = [number(amount / attention_s / 1e9) for amount in (kv_bytes, flops)]
        print("|", " | ".join([f"{depth:,}", *times, *rates]), "|", flush=True)


if __name__ == "__main__":
    main()
