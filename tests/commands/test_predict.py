"""`predict`: memory against real runs and hand counts, and speeds against prices that can be worked out on paper."""

import csv
import json

import infer_prof
import pytest
from infer_prof import InferProfError, Report, _core
from infer_prof.measure import ceilings
from infer_prof.prediction import calibration, devices, prices
from infer_prof.prediction.calibration import Price
from infer_prof.prediction.work import SMALL
from support import pages, probes, tiny
from support.bundles import places
from support.command import command
from support.folders import config_folder
from support.peers import require

pytestmark = pytest.mark.usefixtures("probes", "quick_calibration")

MODELS = json.loads((pages.ROOT / "benches/published/models.json").read_bytes())
GPU = "cuda:bandwidth_gb_s=1000,tflop_s=300,memory_gb={}".format


def one(model, *runtimes, **settings):
    (prediction,) = infer_prof.predict(model, runtimes, **settings).data["predictions"]
    return prediction


def read_bytes(prediction, component):
    return next(
        each["bytes"] for each in prediction["phases"]["decode"]["components"] if each["component"] == component
    )


@pytest.fixture
def llama_8b(tmp_path):
    return config_folder(tmp_path, MODELS["llama-3.1-8b"])


@pytest.fixture
def round_prices(monkeypatch):
    """A nanosecond a byte and a picosecond a FLOP for products, and nothing for the rest."""

    def priced(_, groups, *__):
        return {group: Price(*((1e-9, 1e-12) if group.dtype else (0, 0)), 0, 1, 0) for group in [SMALL, *groups]}

    monkeypatch.setattr(calibration.Calibration, "prices", priced)


def test_memory_is_that_of_a_hand_count(llama_8b):
    found = one(llama_8b, devices=GPU(24), weights="q8_0", depth=7920)
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert found["memory_bytes"]["weights"] == pytest.approx((32 * layer + 128_256 * 4096) * 34 / 32, rel=0.001)
    assert found["memory_bytes"]["kv"] == 8192 * 32 * 2 * 1024 * 2
    assert found["memory_bytes"]["total"] == sum(found["memory_bytes"][key] for key in ("weights", "kv", "scratch"))
    halved = one(llama_8b, "llama.cpp:kv_type=q8_0", devices=GPU(24), weights="q8_0", depth=7920, batch=2)
    assert halved["memory_bytes"]["kv"] == 2 * found["memory_bytes"]["kv"] * 34 / 64


def test_llama_cpp_attends_from_every_row_in_every_layer(llama_8b):
    parts = one(llama_8b, devices=GPU(24), prompt_tokens=100)["phases"]["prefill"]["components"]
    assert next(each["flops"] for each in parts if each["component"] == "attention") == 32 * 32 * 5050 * (4 * 128 + 3)


def test_the_longest_context_fits_and_no_longer_one_does(llama_8b, round_prices):
    longest = one(llama_8b, devices=GPU(12), weights="q8_0")["max_context"]
    fits = [
        one(llama_8b, devices=GPU(12), weights="q8_0", prompt_tokens=tokens - 1, new_tokens=1)["fits"]
        for tokens in (longest, longest + 1)
    ]
    assert 8192 < longest < 131_072 and fits == [True, False]


def test_windows_shared_layers_and_recurrent_states_bound_the_cache(tmp_path):
    def growth(model):
        near, far = (one(model, devices=GPU(80), depth=depth)["memory_bytes"]["kv"] for depth in (4096, 8192))
        return (far - near) / 4096

    # Three global layers own a cache, of one head of 512.
    assert growth("google/gemma-4-E2B-it") == 3 * 2 * 512 * 2
    assert (
        growth(config_folder(tmp_path, tiny.CONFIGS["qwen3_5"] | {"max_position_embeddings": 10_000})) == 2 * 2 * 64 * 2
    )


@pytest.mark.usefixtures("round_prices")
def test_times_are_the_work_at_its_prices(tiny_llama):
    config = tiny.CONFIGS["llama"]
    weights = config["num_hidden_layers"] * config["hidden_size"] * config["intermediate_size"]
    found = one(tiny_llama, weights="f32", prompt_tokens=100, threads=1)
    down = {
        name: next(each["seconds"] for each in phase["components"] if each["component"] == "ffn_down")
        for name, phase in found["phases"].items()
    }
    assert down["decode"]["value"] == pytest.approx(4e-9 * weights)
    # The last layer takes only the last row.
    assert down["prefill"]["value"] == pytest.approx(4e-9 * weights + 2e-12 * 99 * weights * 2 / 3)
    step = found["phases"]["decode"]
    assert step["seconds"]["value"] == pytest.approx(sum(each["seconds"]["value"] for each in step["components"]))
    assert found["decode_tok_s"]["low"] < found["decode_tok_s"]["value"] == pytest.approx(1 / step["seconds"]["value"])
    assert found["basis"] == "calibrated" and 0 < step["floor_s"] < step["seconds"]["low"]


@pytest.mark.usefixtures("round_prices")
def test_a_saved_machine_scales_by_its_ceilings(tiny_llama, tmp_path):
    infer_prof.machine(threads=2).save(tmp_path / "twice.json")
    asked = {"devices": ["this machine", tmp_path / "twice.json"], "threads": 1}
    here, there = infer_prof.predict(tiny_llama, **asked).data["predictions"]
    assert (there["device"], there["basis"]) == ("twice.json", "scaled")
    for key in ("prefill_tok_s", "decode_tok_s"):
        assert there[key]["value"] == pytest.approx(2 * here[key]["value"])
    assert (
        prices.read_bytes_s(devices.parse(tmp_path / "twice.json", lambda path: Report.load(path).data))
        == 2 * probes.MEMORY
    )


@pytest.mark.usefixtures("round_prices")
@pytest.mark.parametrize("policy", ["snapkv:keep=0.25", "quant:bits=4"])
def test_a_policy_leaves_attention_what_it_reads_in_a_real_run(policy, tiny_llama):
    asked = {"prompt_tokens": 600, "new_tokens": 2, "kv": policy, "threads": 1}
    real = infer_prof.profile(tiny_llama, repeat=1, warmup=0, **asked).components()
    wanted = next(row["bytes"] for row in real if row["component"] == "attention")
    assert read_bytes(one(tiny_llama, **asked), "attention") == pytest.approx(wanted, rel=0.01)
    assert wanted < 0.5 * read_bytes(one(tiny_llama, **asked | {"kv": None}), "attention")


def test_published_measurements_lie_in_their_ranges(tmp_path):
    with (pages.ROOT / "benches/published/measurements.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["set"] == "cuda-scoreboard"][::2]
    model = config_folder(tmp_path, MODELS["llama-2-7b"])
    found = infer_prof.predict(
        model, devices=[row["device"] for row in rows], weights="q4_0", prompt_tokens=1, new_tokens=128
    )
    rates = [each["decode_tok_s"] for each in found.data["predictions"]]
    inside = [rate["low"] <= float(row["decode_tok_s"]) <= rate["high"] for rate, row in zip(rates, rows, strict=True)]
    assert len(inside) >= 20 and sum(inside) >= 0.85 * len(inside)


def test_every_figure_of_the_table_has_a_source():
    for row in devices.table().values():
        assert row["kind"] in devices.KINDS and float(row["bandwidth_gb_s"]) > 0
        for figure, source in (("bandwidth_gb_s", "bandwidth"), ("tflop_s", "tflop"), ("memory_gb", "memory")):
            assert not row[figure] or row[f"{source}_source"], row["name"]


@pytest.mark.slow
def test_experts_leave_a_small_gpu_first(tmp_path):
    model = config_folder(tmp_path, MODELS["qwen3-30b-a3b"])
    whole, split = (
        one(model, devices=f"{GPU(size)},host=DDR5-5600 dual channel", weights="q4_k_m") for size in (24, 8)
    )
    seconds = [
        {part["component"]: part["seconds"]["value"] for part in each["phases"]["decode"]["components"]}
        for each in (whole, split)
    ]
    assert (whole["fits"], whole["gpu_share"], split["fits"]) == (True, None, False)
    assert split["gpu_share"] == pytest.approx(7 * 2**30 / split["memory_bytes"]["weights"], abs=0.03)
    assert seconds[1]["qkv_proj"] == seconds[0]["qkv_proj"] and seconds[1]["ffn_down"] > 4 * seconds[0]["ffn_down"]


def test_what_can_t_fit_gets_what_would(llama_8b):
    device = "M2 10-core:memory_gb=16"
    found = one(llama_8b, devices=device)
    assert (found["fits"], found["decode_tok_s"], found["missing"]["decode_tok_s"]) == (False, None, "It does not fit.")
    assert "Use q8_0" in found["notes"][0] and one(llama_8b, devices=device, weights="q8_0")["fits"]
    deep = one(llama_8b, devices=device, weights="q4_k_m", depth=100_000)
    assert f"context of up to {deep['max_context']:,}" in deep["notes"][0]


def test_what_has_no_basis_is_null_with_a_reason(llama_8b):
    assert "CPUs only" in one(llama_8b, "native", devices="RTX 4090")["missing"]["decode_tok_s"]
    found = one(llama_8b, devices="cuda:bandwidth_gb_s=500")
    assert found["decode_tok_s"] and (found["prefill_tok_s"], found["fits"]) == (None, None)
    assert "tflop_s" in found["missing"]["prefill_tok_s"] and "memory_gb" in found["missing"]["fits"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"devices": "RTX 4099"}, "nearest are RTX 4090"),
        ({"devices": "m4 max"}, "M4 Max 32-core, M4 Max 40-core"),
        ({"devices": "cuda"}, "needs its figures"),
        ({"devices": "cuda:bandwidth_gb_s=-1"}, "bandwidth_gb_s must be"),
        ({"devices": "cuda:bandwith=3"}, "Did you mean bandwidth_gb_s"),
        ({"devices": "M4:host=T4"}, "host names the CPU"),
        ({"devices": "absent.json"}, "absent.json"),
        ({"devices": 5}, "A device is a name"),
        ({"devices": "T4", "check": True}, "on this machine"),
        ({"runtimes": "openai:url=http://127.0.0.1:1"}, "-r llama.cpp"),
        ({"weights": "q8_0,q9"}, "Unknown weight type 'q9'"),
        ({"depth": 5000}, "context holds 2048"),
    ],
)
def test_bad_input_is_named(settings, words, tiny_llama):
    with pytest.raises(InferProfError, match=words):
        infer_prof.predict(tiny_llama, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["native", "llama.cpp"])
def test_a_real_calibration_is_kept_and_checked(runtime, tiny_gguf, monkeypatch):
    monkeypatch.setattr(calibration, "_REPEAT", 1)
    require("llama_cpp")
    steps, asked = [], {"prompt_tokens": 16, "new_tokens": 4, "threads": 1}
    found = one(tiny_gguf("qwen3_5_moe"), runtime, check=True, progress=steps.append, **asked)
    assert {"small", "F32 matrices", "F32 experts"} <= {
        step.rpartition(": ")[2] for step in steps if "Calibrating" in step
    }
    parts = {each["component"]: each["seconds"]["value"] for each in found["phases"]["prefill"]["components"]}
    assert {"linear_attn", "conv", "attention", "moe_router"} <= parts.keys() and min(parts.values()) > 0
    assert len(found["measured"]["decode_tok_s"]) == 3 and found["measured"]["peak_memory_bytes"]
    steps.clear()
    again = one(tiny_gguf("qwen3_5_moe"), runtime, progress=steps.append, **asked)
    assert again["decode_tok_s"]["value"] == found["decode_tok_s"]["value"] and not any(
        "Calibrating" in step for step in steps
    )


@pytest.mark.slow
def test_a_calibration_on_a_busy_machine_lasts_only_until_the_machine_is_quiet(tiny_llama, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibration, "_REPEAT", 1)

    def calibrates(share):
        monkeypatch.setattr(_core, "peak_flops", lambda *_: {"f32": ("FMA", [share * 100e9])})
        ceilings.forget()
        one(tiny_llama, prompt_tokens=16, threads=1, progress=(steps := []).append)
        return any("Calibrating" in step for step in steps)

    assert [calibrates(share) for share in (0.5, 0.55, 1.0, 0.5, 1.0)] == [True, False, True, False, False]


def test_a_report_without_ceilings_is_not_advised_to_be_overwritten(llama_8b):
    with pytest.raises(InferProfError, match=r"kv\.json holds no ceilings.* -o NEW\.json$"):
        one(llama_8b, devices=pages.ROOT / "tests/saved/kv.json")


def test_a_floor_here_takes_the_bandwidth_at_the_model_s_own_size(round_prices, tmp_path):
    sizes = {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}
    step = one(config_folder(tmp_path, {"model_type": "llama", **sizes}), threads=1)["phases"]["decode"]
    assert 64 << 20 < (read := sum(each["bytes"] for each in step["components"])) < 256 << 20
    assert step["floor_s"] == pytest.approx(read / probes.MEMORY, rel=0.02)


@pytest.mark.parametrize("dtype", ["f32", "float32"])
def test_torch_s_own_type_is_the_one_that_is_predicted(dtype, llama_8b, round_prices):
    require("torch")
    stored, own = one(llama_8b, "torch"), one(llama_8b, f"torch:dtype={dtype}")
    assert (stored["weights"], own["weights"]) == ("bf16", "f32")
    assert own["memory_bytes"]["weights"] == pytest.approx(4 * 8.03e9, rel=0.01)


def test_torch_under_a_policy_has_no_speed(tiny_llama, round_prices):
    require("torch")
    found = one(tiny_llama, "torch", kv="quant")
    assert found["decode_tok_s"] is None and "unpacks" in found["missing"]["decode_tok_s"]


@pytest.mark.parametrize(
    ("runtime", "device"),
    [("llama.cpp:gpu_layers=10", GPU(24)), ("ollama:gpu_layers=0", GPU(24)), ("torch:device=cuda", "here")],
)
def test_a_placement_that_would_be_ignored_is_refused(runtime, device, llama_8b):
    with pytest.raises(InferProfError, match="name the device with --device"):
        one(llama_8b, runtime, devices=device)


def test_the_command_gives_one_table_and_every_format(llama_8b, tmp_path):
    names = [tmp_path / f"run{ending}" for ending in (".json", ".zip", ".html", ".md", ".csv", ".tex", ".trace.json")]
    outputs = [word for name in names for word in ("-o", name)]
    status, out, _ = command(
        "predict", llama_8b, "--weights", "q8_0,Q4_K_M", "--device", "nvidia rtx-4090", "--device", "M4", *outputs
    )
    assert status == 0 and "published measurements" in out and len(out.splitlines()) < 25
    rows = Report.load(names[0]).tables["predictions"]
    assert [(row["device"], row["weights"]) for row in rows] == [
        (d, w) for d in ("RTX 4090", "M4") for w in ("q8_0", "q4_k_m")
    ]
    assert places(names[1]) == [] and "Decode speed by context" in names[2].read_text(encoding="utf-8")
