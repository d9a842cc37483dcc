"""Fits llama.cpp's speed on each kind of device to published measurements, and prints the error on devices left out.

    python benches/fit_devices.py [--write]

The measurements are in `published/`, each with its source. `--write` saves the constants and the ranges that `predict`
uses. A time is a sum of terms, one for each constant, so only their weights are fitted.
"""

import argparse
import csv
import functools
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from infer_prof.models import resolve
from infer_prof.prediction import devices, prices
from infer_prof.prediction.prices import Constants, Published
from infer_prof.prediction.work import Work
from infer_prof.runtimes import registry
from infer_prof.runtimes.protocol import Workload
from numpy.typing import NDArray
from scipy.optimize import least_squares

PUBLISHED = Path(__file__).with_name("published")
# Builds before this year had slower launches and kernels. They get two terms more, which no prediction uses.
CURRENT_FROM = 2025
# Where a kind's rows say little of a constant, it stays near these.
START = Constants(0.85, 0.6, 5e-6, 0.67, 0.2, 0.5, 0.5, 0.25, 0.3)
OLD_START = (5e-6, 0.3)
PULL, OUTLIERS_FROM = 0.1, 0.1
_IS_SHARE = np.array([name.endswith("share") for name in Constants._fields])
_ARITHMETIC = np.array([False] * 5 + [True] * 4 + [False, True])

Vector = NDArray[np.float64]
Held = tuple[str, float]
"""A device, and a measured time over that of a fit without it."""


@dataclass
class Row:
    device: devices.Device
    phase: str
    seconds: float
    terms: Vector
    """With every weight at 1, and at a peak of 1 TFLOP/s."""

    def predicted_s(self, weights: Vector, tflop_s: float) -> float:
        return float(np.where(_ARITHMETIC, self.terms / tflop_s, self.terms) @ weights)


@functools.cache
def work_of(model: str, weights: str, chunk: int) -> Work:
    config = json.loads((PUBLISHED / "models.json").read_bytes())[model] | {"max_position_embeddings": 1 << 18}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        # gpt-oss's files keep their MXFP4 experts, and have the rest in Q8_0.
        return Work(resolve(folder), registry.parse(f"llama.cpp:batch_size={chunk}"), weights.replace("mxfp4", "q8_0"))


def terms_of(ops: list[Any], device: devices.Device, is_old: bool) -> Vector:
    def alone(index: int) -> float:
        values = np.where(np.arange(len(START)) == index, 1.0, np.where(_IS_SHARE, math.inf, 0.0))
        own = Published(device, Constants(*values.tolist()), 1e12)
        return sum(own.seconds(op) or 0.0 for op in ops)

    terms = np.array([alone(index) for index in range(len(START))])
    return np.append(terms, is_old * np.array([terms[2], terms[5:].sum()]))


def read_rows() -> Iterator[Row]:
    with (PUBLISHED / "measurements.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            device, work = devices.parse(row["device"], dict), work_of(row["model"], row["weights"], int(row["ubatch"]))
            depth, is_old = int(row["depth"]), int(row["year"] or CURRENT_FROM) < CURRENT_FROM
            if row["decode_tok_s"]:
                ops = work.decode(Workload(1, 128, depth, 1, 1))
                yield Row(device, "decode", 1 / float(row["decode_tok_s"]), terms_of(ops, device, is_old))
            if row["prefill_tok_s"]:
                ops = work.prefill(Workload(tokens := int(row["prompt_tokens"]), 1, depth, 1, 1))
                yield Row(device, "prefill", tokens / float(row["prefill_tok_s"]), terms_of(ops, device, is_old))


def fit(rows: list[Row], peaks: dict[str, float]) -> Vector:
    """The decode rows decide their own terms, and the prefill rows the arithmetic."""
    weights = np.append(np.where(_IS_SHARE, 1 / np.array(START), START), OLD_START)
    for phase, free in (("decode", ~_ARITHMETIC), ("prefill", _ARITHMETIC)):
        own = [row for row in rows if row.phase == phase and (phase == "decode" or row.device.name in peaks)]
        terms = np.array([np.where(_ARITHMETIC, row.terms / peaks.get(row.device.name, 1), row.terms) for row in own])
        # A device with many rows counts for more than one with few, but not in proportion.
        names = [row.device.name for row in own]
        sway, seconds = np.array([names.count(name) ** -0.25 for name in names]), np.array([row.seconds for row in own])

        def residuals(
            logs: Vector, terms: Vector = terms, free: Any = free, sway: Vector = sway, seconds: Vector = seconds
        ) -> Vector:
            tried = weights.copy()
            tried[free] *= np.exp(logs)
            return np.append(sway * np.log(terms @ tried / seconds), PULL * logs)

        # No reading beats the nominal bandwidth.
        least = np.where(np.arange(len(weights)) < 2, -np.log(weights), -np.inf)[free]
        found = least_squares(
            residuals, np.zeros(free.sum()), bounds=(least, np.inf), loss="soft_l1", f_scale=OUTLIERS_FROM
        )
        weights[free] *= np.exp(found.x)
    return weights


def own_peak(rows: list[Row], weights: Vector) -> float:
    """The TFLOP/s that best explain one device's prefill."""
    rest = [row.predicted_s(weights, math.inf) for row in rows]
    pairs = zip(rows, rest, strict=True)
    return float(
        np.median([(row.predicted_s(weights, 1) - s) / max(row.seconds - s, row.seconds / 4) for row, s in pairs])
    )


def of_kind(rows: list[Row]) -> tuple[Vector, dict[str, float], dict[str, list[Held]]]:
    """The weights, each device's own peak, and the held-out rows."""
    names = list(dict.fromkeys(row.device.name for row in rows))
    prefills = {
        name: own for name in names if (own := [r for r in rows if (r.device.name, r.phase) == (name, "prefill")])
    }
    nominal = {row.device.name: row.device.tflop_s for row in rows if row.device.tflop_s}
    # No CPU has a nominal peak, so each gets the one that explains it, and its rows are left out one at a time.
    start = np.append(np.where(_IS_SHARE, 1 / np.array(START), START), OLD_START)
    peaks = nominal or {name: own_peak(own, start) for name, own in prefills.items()}
    ratios: dict[str, list[Held]] = {"prefill": [], "decode": []}
    for name in names:
        weights = fit([row for row in rows if row.device.name != name], peaks)
        for row in (row for row in rows if row.device.name == name):
            peak = 1.0 if row.phase == "decode" else nominal.get(name)
            if peak is None and not nominal and (others := [each for each in prefills[name] if each is not row]):
                peak = own_peak(others, weights)
            ratios[row.phase] += [(name, row.seconds / row.predicted_s(weights, peak))] if peak else []
    weights = fit(rows, peaks)
    return weights, {name: own_peak(own, weights) for name, own in prefills.items()}, ratios


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def spread_of(held: list[Held]) -> list[float]:
    """It holds nine in ten, whether rows or devices count alike."""
    names, ratios = zip(*held, strict=True)
    by_device = [1 / names.count(name) for name in names]
    ends = [np.percentile(ratios, (5, 95), method="inverted_cdf", weights=weights) for weights in (None, by_device)]
    return [rounded(np.min(ends)), rounded(np.max(ends))]


def errors(ratios: list[Held]) -> str:
    """Of the predicted rate."""
    median, high = np.percentile(np.abs(np.array([ratio for _, ratio in ratios]) - 1), (50, 90))
    return f"{len(ratios)} | {median:.0%} / {high:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true")
    args, rows = parser.parse_args(), list(read_rows())
    fitted: dict[str, Any] = {"kinds": {}, "flop_s": {}}
    every: dict[str, list[Held]] = {"prefill": [], "decode": []}
    print("| kind | devices | decode rows | median / 90th percentile | prefill rows | median / 90th percentile |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind in devices.KINDS:
        weights, peaks, ratios = of_kind(own := [row for row in rows if row.device.kind == kind])
        values = np.where(_IS_SHARE, 1 / weights[: len(START)], weights[: len(START)])
        spread = {phase: spread_of(each) for phase, each in ratios.items()}
        fitted["kinds"][kind] = {"constants": Constants(*map(rounded, values))._asdict(), "spread": spread}
        fitted["flop_s"] |= {name: rounded(1e12 * peak) for name, peak in peaks.items()}
        every = {phase: each + ratios[phase] for phase, each in every.items()}
        count = len({row.device.name for row in own})
        print(f"| {kind} | {count} | {errors(ratios['decode'])} | {errors(ratios['prefill'])} |")
    print(
        f"| all | {len({row.device.name for row in rows})} | {errors(every['decode'])} | {errors(every['prefill'])} |"
    )
    if args.write:
        Path(prices.__file__).with_name("fitted.json").write_text(json.dumps(fitted, indent=1) + "\n")


if __name__ == "__main__":
    main()
