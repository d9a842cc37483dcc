import infer_prof
import pytest
from infer_prof import InferProfError, Scenario
from infer_prof.runtimes.protocol import RunFailed, Unavailable
from infer_prof.runtimes.registry import parse
from infer_prof.runtimes.torch.matrix import matrix
from support import runtimes, tiny
from support.peers import require
from support.runtimes import driven

QUICK = {"prompt_tokens": 8, "new_tokens": 4, "repeat": 2, "warmup": 1}


def names(*filters):
    return [spec.label.removeprefix("torch:") for spec in matrix(filters)]


def test_filters_pick_a_part_of_the_grid():
    assert len(set(names())) == 5 * 7
    assert names("eager") == [name for name in names() if name.startswith("eager/")]
    assert len(names("*/eager")) == len(names("sdpa")) == 5
    assert len(names("sdpa*")) == 25
    assert names("compiled/sdpa") == [
        f"compiled-{mode}/sdpa" for mode in ("default", "reduce-overhead", "max-autotune")
    ]
    assert names("kernelized/sdpa,eager/eager", "eager/eager") == ["eager/eager", "kernelized/sdpa"]


def test_the_grid_takes_its_other_options_from_the_base():
    (spec,) = matrix(["compiled-max-autotune/sdpa_flash"], parse("torch:dtype=f16,device=cuda:1"))
    assert (spec.options.dtype, spec.options.device) == ("f16", "cuda:1")
    assert (spec.options.compile, spec.options.attn) == ("max-autotune", "sdpa_flash")
    assert not spec.in_process


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: matrix(["eager", "spda"]), "Did you mean sdpa"),
        (lambda: matrix([], parse("torch:attn=eager")), "sets attn"),
        (lambda: Scenario("s", attn="flash"), "Unknown torch attn"),
        (lambda: Scenario("s", compile="default", use_cache=False), "static cache"),
        (lambda: Scenario("s", compile_options={"fullgraph": True}), "needs a compile mode"),
        (lambda: Scenario("s", compile="default", compile_options={"full_graph": True}), "Did you mean fullgraph"),
        (lambda: Scenario("s", generation={"max_new_tokens": 9}), "max_new_tokens"),
    ],
)
def test_bad_input(make, words):
    with pytest.raises(InferProfError, match=words):
        make()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("eager/sdpa_efficient", "CUDA"),
        ("eager/sdpa_cudnn", "CUDA"),
        ("eager/flash_attention_2", "CUDA"),
        ("compiled-reduce-overhead/sdpa", "CUDA graphs"),
        ("kernelized/sdpa", "kernel"),
    ],
)
def test_what_a_cpu_cannot_run_is_refused(cell, words, tiny_llama):
    require("torch")
    (spec,) = matrix([cell], parse("torch:device=cpu"))
    with pytest.raises(Unavailable, match=words), driven(spec.options, tiny_llama):
        pass


@pytest.mark.slow
def test_neither_compiling_nothing_nor_compiling_again_passes_for_compiled(tiny_llama):
    torch = require("torch")
    scenario = Scenario("s", device="cpu", compile="default", compile_options={"backend": "eager"})
    with driven(scenario, tiny_llama, p=9) as compiled, driven(scenario, tiny_llama, p=10) as switched_off:
        compiled.run()
        with torch._dynamo.config.patch(disable=True), pytest.raises(Unavailable, match="Nothing was compiled"):
            switched_off.run()
        torch.compiler.reset()
        with pytest.raises(RunFailed, match="compile again"):
            compiled.run()


@pytest.mark.slow
def test_eager_and_compiled(tmp_path):
    # The compiler's time grows with the layers.
    model = tiny.save(tiny.build("llama", num_hidden_layers=1), tmp_path)
    filters = ["eager/sdpa", "eager/sdpa_cudnn", "compiled-default/sdpa"]
    eager, cudnn, compiled = infer_prof.bench(model, "torch:device=cpu,dtype=f32", torch_matrix=filters, **QUICK).runs
    assert [run["status"] for run in (eager, cudnn, compiled)] == ["ok", "skipped", "ok"], compiled["reason"]
    assert "CUDA" in cudnn["reason"]
    assert (eager["compile_s"], eager["settings"]["cache"]) == (None, "dynamic")
    assert compiled["settings"]["cache"] == "static"
    assert compiled["compile_s"] > min(request["arrivals_s"][-1] for request in compiled["warmups"])
    assert [(run["prompt_tokens"], run["new_tokens"]) for run in (eager, compiled)] == [(8, 4)] * 2


@pytest.mark.slow
def test_user_scenarios(tiny_llama):
    torch = require("torch")
    calls, threads = [], torch.get_num_threads()

    def fail(model):
        model.register_forward_pre_hook(lambda *_: 1 / 0)

    def note(name):
        return lambda model: calls.append((name, type(model).__name__))

    scenarios = [
        Scenario("beams", device="cpu", generation={"num_beams": 2}, setup=note("setup"), teardown=note("teardown")),
        Scenario("broken", device="cpu", setup=fail, teardown=note("after a failure")),
    ]
    beams, broken = infer_prof.bench(tiny_llama, scenarios, threads=1, **QUICK).runs
    assert (beams["label"], beams["status"], beams["settings"]["generation"]) == ("torch:beams", "ok", {"num_beams": 2})
    assert [len(repeat["arrivals_s"]) for repeat in beams["repeats"]] == [4, 4]
    assert broken["status"] == "failed"
    assert "ZeroDivisionError" in broken["reason"]
    assert calls == [(name, "LlamaForCausalLM") for name in ("setup", "teardown", "after a failure")]
    assert torch.get_num_threads() == threads


def test_a_cache_that_generation_settings_ask_for_has_room_after_a_depth(tiny_llama):
    require("torch")
    scenario = Scenario("s", device="cpu", generation={"cache_implementation": "static"})
    with driven(scenario, tiny_llama, d=4) as driver:
        assert (driver.run().new_tokens, driver.facts.settings["cache"]) == (4, "static")


@pytest.mark.slow
def test_without_a_cache_every_step_runs_the_whole_sequence(tiny_llama):
    require("torch")
    with driven(Scenario("s", device="cpu", use_cache=False), tiny_llama, p=8, n=3) as driver:
        flops = [runtimes.matrix_flops(laps)[0, "o_proj"] for laps in driver.run(instrumented=True).laps]
    assert flops == [rows * 2 * 256 * 256 for rows in (8, 9, 10)]
