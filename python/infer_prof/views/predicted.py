"""Predicted figures, wherever they stand."""

from infer_prof.pages.blocks import Text, styled
from infer_prof.pages.text import number
from infer_prof.record.schema import Estimate

BASES: dict[str | None, str] = {
    "calibrated": "The speeds rest on a calibration on this machine.",
    "scaled": "The speeds rest on a calibration on this machine, scaled by that CPU's bandwidth and peak.",
    "published": "The speeds rest on others' published measurements of llama.cpp.",
}


def ranged(estimate: Estimate) -> Text:
    ends = f" {number(estimate['low'])}–{number(estimate['high'])}"
    return *styled("bold", number(estimate["value"])), *styled("dim", ends)
