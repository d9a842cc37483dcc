"""`bench` on several weight types or files, with what each loses."""

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, Report
from infer_prof.analysis import retest
from support import tiny
from support.bundles import places
from support.command import command
from support.peers import require
from testbed import gguf_writer

SMALL = {"prompt_tokens": 4, "new_tokens": 2, "repeat": 1, "warmup": 0, "threads": 1}
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps."


@pytest.mark.slow
def test_the_losses_are_those_that_torch_works_out(tiny_llama):
    torch, asked = require("torch"), SMALL | {"prompt_tokens": None, "prompt": TEXT}
    coarse, exact = (
        run["quality"] for run in infer_prof.bench(tiny_llama, weights="q4_0,f32", quality=True, **asked).runs
    )
    model = infer_prof.load(tiny_llama, weights="q4_0")
    ids = model.encode(TEXT)
    ours = torch.tensor(model._engine.session().feed_all(ids[:-1])).log_softmax(-1)
    theirs = torch.tensor(np.array(tiny.logits(tiny.reference("llama"), ids[:-1]))).log_softmax(-1)
    assert (exact["kl"], exact["top1"], coarse["reference"], coarse["tokens"]) == (
        0,
        1,
        "native:weights=f32",
        len(ids) - 1,
    )
    assert coarse["kl"] == pytest.approx(torch.kl_div(ours, theirs, log_target=True).sum(-1).mean().item(), rel=0.02)
    assert coarse["top1"] == pytest.approx(
        (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(), abs=1 / len(ids)
    )
    for found, logs in ((coarse, ours), (exact, theirs)):
        wanted = torch.nn.functional.nll_loss(logs, torch.tensor(ids[1:])).exp().item()
        assert found["perplexity"] == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
def test_several_files_give_one_table_and_a_chart(tiny_llama, tmp_path):
    files = [
        gguf_writer.write(tmp_path / f"{kind}.gguf", *gguf_writer.contents(tiny_llama), kind)
        for kind in ("Q8_0", "F16")
    ]
    flags = ["-p", "4", "-n", "2", "--repeat", "1", "-o", tmp_path / "run.zip", "-o", tmp_path / "run.html"]
    status, out, _ = command("bench", *files, "--quality", *flags)
    small, large = Report.load(tmp_path / "run.zip").tables["quality"]
    assert status == 0 and "Size, speed and loss" in out and places(tmp_path / "run.zip") == []
    assert 0 == large["kl"] < small["kl"] < 0.01 and small["weight_bytes"] == pytest.approx(
        large["weight_bytes"] * 34 / 64
    )
    assert "Speed against loss" in (tmp_path / "run.html").read_text(encoding="utf-8")


def test_what_can_t_be_scored_is_refused_before_the_timing(tiny_llama, tiny_gemma4):
    for model, settings, words in (
        ([tiny_llama, tiny_gemma4], {}, "different vocabularies"),
        (tiny_llama, {"random_weights": True}, "no quality"),
        (tiny_llama, {"runtimes": "torch"}, "-r native"),
    ):
        with pytest.raises(InferProfError, match=words):
            infer_prof.bench(model, quality=True, progress=pytest.fail, **settings)


@pytest.mark.parametrize(
    ("model", "is_gguf", "words"),
    [
        ("ollama:gemma4:e2b-it-bf16", True, "In Ollama, pull the tag of gemma4 that ends in -q4_K_M."),
        ("owner/repo-GGUF:F16", True, "The file to get is owner/repo-GGUF:Q4_K_M."),
        ("models/a.gguf", True, "The file to get is the one that ends in Q4_K_M.gguf."),
        ("owner/repo", False, ""),
    ],
)
def test_advice_names_the_file_or_the_tag(model, is_gguf, words):
    assert retest.where_to_get(model, is_gguf, "q4_k_m") == words
