"""The costs that are planned from a spec, against those that a real run counts."""

from collections import Counter

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, _core
from infer_prof.models import resolve
from support import tiny
from support.folders import config_folder

DEPTH, PROMPT = 40, 300


def totals(laps):
    """Experts that happen to be chosen fall into other groups than those that are expected, so laps are summed."""
    sums = Counter()
    for lap in laps:
        sums.update({(lap["layer"], lap["component"], lap["kind"], key): lap[key] for key in ("flops", "bytes")})
    return +sums


def run(model, batch):
    rng, decoder = np.random.default_rng(0), model._engine.decoder(batch)
    decoder.extend(rng.integers(model.vocab_size, size=(batch, DEPTH)).tolist())
    decoder.record = True
    decoder.prefill(rng.integers(model.vocab_size, size=(batch, PROMPT)).tolist())
    decoder.step()
    return [[lap for lap in laps if lap["component"] != "sample"] for laps in decoder.take_laps()], decoder


def both(folder, weights):
    source = resolve(folder)
    plan = _core.Plan(source.spec.to_json(), None, weights=weights, random_type=source.float_type)
    return plan, infer_prof.load(folder, random_weights=True, weights=weights, threads=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_plan_counts_what_a_run_counts(name, tmp_path):
    plan, model = both(config_folder(tmp_path, tiny.CONFIGS[name] | {"dtype": "float16"}), "q4_k_m")
    (prefill, step), _ = run(model, 1)
    assert totals(plan.prefill(DEPTH, PROMPT)) == totals(prefill)
    assert totals(plan.step(DEPTH + PROMPT)) == totals(step)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "lfm2"])
def test_a_batch_and_its_state(name, tmp_path):
    plan, model = both(config_folder(tmp_path, tiny.CONFIGS[name] | {"dtype": "float16"}), None)
    (_, step), decoder = run(model, 3)
    assert totals(plan.step(DEPTH + PROMPT, 3)) == totals(step)
    grown = plan.state_bytes(DEPTH + PROMPT + 1) - plan.state_bytes(0)
    assert 3 * grown == decoder.kv_bytes
    assert (plan.state_bytes(0) > 0) == (name != "llama")


def test_a_batch_reaches_as_many_experts_as_random_choices_would(tmp_path):
    config = tiny.CONFIGS["qwen3_moe"] | {"num_experts": 64, "num_experts_per_tok": 4}
    plan, rng = _core.Plan(resolve(config_folder(tmp_path, config)).spec.to_json(), None), np.random.default_rng(0)

    def read(batch):
        laps = (lap for lap in plan.step(0, batch) if lap["component"] == "ffn_down")
        return sum(lap["bytes"] - lap["activation_bytes"] for lap in laps)

    for batch in (2, 8, 40):
        reached = np.mean([len(np.unique(rng.random((batch, 64)).argsort()[:, :4])) for _ in range(2000)])
        assert 4 * read(batch) / read(1) == pytest.approx(reached, abs=0.6)


def test_packed_bf16_and_the_screened_head_are_planned_at_their_least(tmp_path):
    config = tiny.CONFIGS["llama"] | {"vocab_size": 20_000, "intermediate_size": 8192, "dtype": "bfloat16"}
    plan, model = both(config_folder(tmp_path, config), None)
    (_, step), _ = run(model, 1)
    planned, real = ({key: v for key, v in totals(each).items() if "bytes" in key} for each in (plan.step(340), step))
    assert planned.keys() == real.keys()
    assert all(planned[key] <= real[key] for key in real)
    assert sum(planned.values()) == pytest.approx(sum(real.values()), rel=0.05)


def test_a_model_beyond_any_memory_is_planned_and_its_limits_hold(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
    config = tiny.CONFIGS["llama"] | sizes | {"max_position_embeddings": 1 << 17, "dtype": "float16"}
    plan = _core.Plan(resolve(config_folder(tmp_path, config)).spec.to_json(), None, random_type="f16")
    ffn = [lap for lap in plan.step(100_000) if lap["component"] == "ffn_down"]
    assert sum(lap["flops"] for lap in ffn) == 126 * 2 * 16384 * 53248
    with pytest.raises(InferProfError, match="131073 tokens exceed"):
        plan.step(1 << 17)
    with pytest.raises(InferProfError, match="batch of 0"):
        plan.step(0, 0)
