import json
import time

import httpx
import infer_prof
import pytest
from infer_prof.runtimes.protocol import RunFailed, Unavailable
from infer_prof.runtimes.servers.ollama import base_url, find_gemma
from support import fake_server
from support.fake_server import DROP, HANG
from support.runtimes import driven
from testbed.ollama import free_address


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("example.com", "http://example.com:11434"),
        ("example.com:1234", "http://example.com:1234"),
        (":1234", "http://127.0.0.1:1234"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("::", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        ("[::1]:1234", "http://[::1]:1234"),
        ("http://example.com", "http://example.com:80"),
        ("https://example.com/ollama/", "https://example.com:443/ollama"),
        (' "localhost:1234" ', "http://localhost:1234"),
        ("https://me:pw@example.com:8443", "https://me:pw@example.com:8443"),
    ],
)
def test_ollama_host(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert base_url() == url


@pytest.mark.parametrize("host", ["ftp://example.com", "example.com:port", "example.com:70000", "[::1"])
def test_a_bad_ollama_host(host, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    with pytest.raises(infer_prof.InferProfError, match="OLLAMA_HOST"):
        base_url()


def test_no_server_says_how_to_start_one(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_address())
    with pytest.raises(Unavailable, match="ollama serve"):
        find_gemma()


@pytest.mark.slow
class TestRealServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def tag(ollama, smollm2):
        return ollama.create("peer-smollm2", smollm2)

    def test_repeating_bench_does_not_inflate_the_prefill_rate(self, ollama, tag, probes):
        text = " ".join(["The quick brown fox jumps over the lazy dog."] * 24)
        body = {"model": tag, "prompt": text, "raw": True, "stream": False, "options": {"num_predict": 1}}
        body["options"] |= {"num_thread": 1, "num_ctx": 2048}
        rates = []
        for _ in range(4):
            answer = httpx.post(f"{ollama.url}/api/generate", json=body, timeout=120, trust_env=False).json()
            rates.append(answer["prompt_eval_count"] / answer["prompt_eval_duration"] * 1e9)
        inflated = max(rates[1:])
        assert inflated > 8 * rates[0], "the server no longer caches prompts, so this test shows nothing"

        for _ in range(2):
            (run,) = infer_prof.bench(
                f"ollama:{tag}", "ollama", prompt=text, new_tokens=1, threads=1, repeat=2, warmup=0
            ).runs
            assert run["metrics"]["server_prefill_tok_s"]["max"] < inflated / 4
            assert run["metrics"]["prefill_tok_s"]["max"] < inflated / 4

    @pytest.mark.usefixtures("probes")
    def test_a_profile_sets_it_beside_a_device_s_prediction_and_floor(self, ollama, smollm2, tag, tmp_path):
        """The devices are far from any that the server could run on, so that no verdict rests on its speed."""
        # On a busy machine, a request of very few tokens may look like a burst, and then has no decode rate.
        asked = {"prompt_tokens": 16, "new_tokens": 8, "repeat": 3, "warmup": 0, "threads": 1}
        fast = infer_prof.profile(tag, "ollama", device="cuda:bandwidth_gb_s=1e5,tflop_s=1e5", **asked)
        by_code = {each["code"]: each for each in fast.findings if each["phase"] == "decode"}
        assert by_code.keys() == {"server", "weights", "bound"} and by_code["server"]["command"].startswith(
            "infer-prof tune"
        )
        assert "ends in -q4_K_M" in by_code["weights"]["message"]
        step = next(row for row in fast.tables["diagnosis"] if row["phase"] == "decode")
        assert step["floor_s"] == pytest.approx(2 * 134.5e6 / 1e14, rel=0.02)
        assert step["measured_s"] == fast.runs[0]["metrics"]["tpot_s"]["median"]
        fast.save(tmp_path / "run.zip")
        assert infer_prof.verify(tmp_path / "run.zip").data["status"] == "ok"
        slow = infer_prof.profile(tag, "ollama", device="cuda:bandwidth_gb_s=0.002", **asked)
        assert [each["code"] for each in slow.findings] == ["device"]
        (unnamed,) = infer_prof.profile(None, f"ollama:model={tag}", **asked).data["diagnoses"]
        assert unnamed["predicted"] is None and "Give MODEL" in unnamed["reason"]
        route = f"openai:url={ollama.url}/v1,model={tag}"
        (other,) = infer_prof.profile(smollm2, route, device="RTX 4090", **asked).data["diagnoses"]
        assert (other["predicted"]["weights"], other["predicted"]["basis"]) == ("bf16", "published")

    @pytest.mark.usefixtures("probes")
    def test_tune_ends_with_a_modelfile_that_it_takes(self, ollama, tag, tmp_path):
        tune = infer_prof.tune(tag, "ollama:batch_size=64", seconds=1, prompt_tokens=8, new_tokens=2, threads=1).data[
            "tune"
        ]
        (tmp_path / "Modelfile").write_text(tune["command"])
        ollama.run("create", "peer-tuned", "-f", str(tmp_path / "Modelfile"))
        shown = ollama.run("show", "peer-tuned", "--parameters").split()
        ollama.run("rm", "peer-tuned")
        assert shown[shown.index("num_thread") + 1] == str(tune["threads"]) and "num_batch" in shown
        assert "num_ctx" not in shown, "the user's context is left as it is"

    @pytest.mark.usefixtures("probes")
    def test_bench_takes_several_of_its_models(self, tag):
        asked = {"prompt_tokens": 8, "new_tokens": 1, "repeat": 1, "warmup": 0, "threads": 1}
        runs = infer_prof.bench([f"ollama:{tag}", f"ollama:{tag}:latest"], "ollama", **asked).runs
        assert [run["status"] for run in runs] == ["ok", "ok"], runs[0]["reason"]

    @pytest.mark.usefixtures("probes")
    def test_tune_gives_the_server_s_count_of_a_text_and_no_threads_that_it_did_not_ask_for(self, tag):
        data = infer_prof.tune(tag, "ollama", seconds=0.01, prompt="Once upon a time there was", new_tokens=2).data
        # Six words, after a fresh prefix of four and a line end.
        assert 10 <= data["settings"]["prompt_tokens"] <= 14 and data["tune"]["trials"][0]["threads"] is None

    def test_counts_facts_and_answer(self, ollama, tag):
        with driven(f"ollama:model={tag},batch_size=32,gpu_layers=0", p=50, n=6) as driver:
            sample, facts = driver.run(), driver.facts
            answer = driver.runtime.answer("The capital of France is", 3)
        assert (sample.prompt_tokens, sample.new_tokens, len(sample.arrivals_s)) == (50, 6, 6)
        assert 0 < sample.figures["server_ttft_s"] < sample.arrivals_s[0]
        assert (facts.device, facts.threads, facts.model["architecture"]) == ("cpu", 1, "llama")
        assert facts.version in ollama.run("--version")
        assert facts.weights in ("f16", "bf16")
        assert answer.text.startswith(" Paris")

    def test_the_stop_token_is_a_token_with_an_arrival(self, tag):
        with driven("ollama", f"ollama:{tag}", n=40) as driver:
            sample = driver.run("<|im_start|>user\nSay hi<|im_end|>\n<|im_start|>assistant\nHi! How can I help")
        assert len(sample.arrivals_s) == sample.new_tokens < 40

    def test_a_prompt_is_never_cut(self, tag):
        with (
            driven("ollama", tag, p=9000) as driver,
            pytest.raises(infer_prof.InferProfError, match="context holds 8192"),
        ):
            driver.run()
        # Few words, but more tokens than the context that the workload asked for.
        with driven("ollama", tag) as driver, pytest.raises(RunFailed, match="context length"):
            driver.run("1" * 3000)

    def test_a_model_that_was_loaded_keeps_its_own_keep_alive(self, ollama, tag):
        body = {"model": tag, "keep_alive": -1, "stream": False}
        httpx.post(f"{ollama.url}/api/generate", json=body, timeout=120, trust_env=False).raise_for_status()
        with driven("ollama", tag) as driver:
            driver.run()
            assert "minutes from now" in ollama.run("ps")
        assert "Forever" in ollama.run("ps")
        ollama.run("stop", tag)

    def test_no_parser_holds_back_a_thinking_model_s_white_space(self, ollama, tag):
        template = (
            "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}{{ end }}"
        )
        body = {"model": "peer-thinking", "from": tag, "template": template, "stream": False}
        httpx.post(f"{ollama.url}/api/create", json=body, timeout=120, trust_env=False).raise_for_status()
        try:
            assert "thinking" in ollama.run("show", "peer-thinking")
            with driven("ollama", "peer-thinking") as driver:
                answer = driver.runtime.answer("def f():\n    return 1\n\ndef g():\n    return 2\n\ndef h():", 4)
        finally:
            ollama.run("rm", "peer-thinking")
        assert answer.text.startswith("\n")
        assert len(answer.sample.arrivals_s) == 4

    def test_an_absent_model_lists_the_present_ones(self, tag):
        with pytest.raises(Unavailable, match=f"no model nothing.*{tag}"), driven("ollama:model=nothing"):
            pass

    def test_flags_that_it_cannot_honour(self, tag):
        with pytest.raises(Unavailable, match="convert weights to q4_0"), driven("ollama", tag, weights="q4_0"):
            pass
        with pytest.raises(Unavailable, match="random weights"), driven("ollama", tag, random_weights=True):
            pass
        with pytest.raises(Unavailable, match="OLLAMA_KV_CACHE_TYPE"), driven("ollama:kv_type=q8_0", tag):
            pass

    @pytest.mark.parametrize("api", ["completions", "chat"])
    def test_its_openai_route(self, ollama, tag, smollm2, api, monkeypatch):
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        with driven(f"openai:url={ollama.url}/v1,model={tag},api={api}", smollm2, p=60, n=4) as driver:
            sample = driver.run()
            assert not driver.facts.settings["ids"]
        assert (sample.prompt_tokens, sample.new_tokens, len(sample.arrivals_s)) == (60, 4, 4)
        with pytest.raises(RunFailed, match="404"), driven(f"openai:url={ollama.url}/v1,model=nothing,api={api}"):
            pass

    def test_gemma4_is_found_and_unloaded_afterwards(self, ollama, tag, tiny_gemma4_gguf):
        gemma = ollama.create("peer-gemma", tiny_gemma4_gguf) + ":latest"
        try:
            assert find_gemma()[1] == gemma
            with driven("ollama", gemma) as driver:
                assert driver.run().new_tokens >= 1
                assert gemma in ollama.run("ps")
            assert "minutes from now" not in "".join(line for line in ollama.run("ps").splitlines() if gemma in line)
        finally:
            ollama.run("rm", gemma)


def line(**fields):
    return json.dumps(fields).encode() + b"\n"


def token(piece):
    return line(response=piece, done=False)


def done(body, new_tokens=None, **fields):
    counts = {"prompt_eval_count": len(body["prompt"].split()) + 1, "eval_count": new_tokens or wanted(body)}
    return line(done=True, **{"done_reason": "stop" if new_tokens else "length"} | counts | fields)


def wanted(body):
    return body.get("options", {}).get("num_predict", 1)


def sound(body):
    return 200, [*(token(f" {index}") for index in range(wanted(body))), done(body)]


@pytest.mark.slow
class TestFakeServer:
    @pytest.fixture
    def server(self, monkeypatch):
        """Answers soundly, but with `server.timed(body)` when more than one token is asked for."""

        def generate(body):
            return (
                (200, {"done": True}) if not body.get("prompt") else (server.timed if wanted(body) > 1 else sound)(body)
            )

        routes = {
            "/api/version": lambda _: (200, {"version": "0.24.0"}),
            "/api/tags": lambda _: (200, {"models": server.tags}),
            "/api/ps": lambda _: (200, {"models": [server.tags[0]]}),
            "/api/show": lambda _: (200, {"model_info": server.metadata}),
            "/api/generate": generate,
        }
        with fake_server.serve(routes) as server:
            server.timed, server.tags, server.metadata = sound, [{"name": "m:latest", "size": 100}], {}
            monkeypatch.setenv("OLLAMA_HOST", server.url)
            yield server

    @pytest.mark.parametrize("tags", [7, ["m"], [{"size": 1}], [{"name": 7}], [{"name": "m", "size": "big"}]])
    def test_a_misshapen_list_of_models(self, server, tags):
        server.tags = tags
        with pytest.raises(Unavailable, match=r"does not allow \(models"):
            find_gemma()

    def test_it_keeps_its_own_threads_unless_some_are_given(self, server):
        with driven("ollama", "m", threads=3, threads_given=False) as driver:
            driver.run()
            assert driver.facts.threads is None
        asked = [body["options"] for _, body, _ in server.requests if body and "options" in body]
        assert asked and not any("num_thread" in options for options in asked)

    @pytest.mark.parametrize(("runtime", "drafted"), [("ollama", 0), ("ollama:draft_tokens=3", 3)])
    def test_it_neither_drafts_thinks_nor_unloads_unless_asked(self, server, runtime, drafted):
        with driven(runtime, "m") as driver:
            driver.run()
            assert driver.facts.settings["draft_tokens"] == drafted
            bodies = [body for path, body, _ in server.requests if path == "/api/generate"]
        assert {(each["options"]["draft_num_predict"], each["think"], each["keep_alive"]) for each in bodies} == {
            (drafted, False, 600)
        }

    def test_loading_is_no_part_of_the_prefill(self, server):
        server.timed = lambda body: (200, [0.5, *sound(body)[1][:-1], done(body, load_duration=5e8)])
        with driven("ollama", "m") as driver:
            start_s = time.perf_counter()
            sample = driver.run()
        assert sample.arrivals_s[-1] < time.perf_counter() - start_s - 0.5
        assert sample.figures["server_load_s"] == 0.5

    def test_a_stream_that_is_faster_than_the_server_says_gives_no_rate(self, server):
        server.timed = lambda body: (200, [*sound(body)[1][:-1], done(body, eval_duration=6e10)])
        with driven("ollama", "m") as driver:
            assert driver.run().missing.keys() >= {"decode_tok_s", "prefill_tok_s"}

    def test_settings_reach_every_request_alike(self, server):
        with driven("ollama:gpu_layers=7,batch_size=64", "m", p=3000, threads=3) as driver:
            del server.requests[:]
            driver.run()
        bodies = [body for path, body, _ in server.requests if path == "/api/generate"]
        settings = {"num_gpu": 7, "num_batch": 64, "num_thread": 3, "num_ctx": 4096, "temperature": 0}
        assert len(bodies) == 2
        assert all(settings.items() <= body["options"].items() for body in bodies)
        assert all(body["raw"] and body["truncate"] is False for body in bodies)

    @pytest.mark.parametrize(
        ("answer", "words"),
        [
            ((200, [token("a"), token("b")]), "cut short"),
            ((200, [token("a"), DROP]), "cut short"),
            ((200, [token("a"), line(error="runner crashed")]), "reported an error: runner crashed"),
            ((200, [token("a"), HANG]), "stalled"),
            ((200, [line(response=7)]), "does not allow.*response"),
            ((200, [token("a"), line(done=True, eval_count="many")]), "does not allow.*eval_count"),
            ((404, {"error": "model 'm' not found"}), "404: model 'm' not found"),
            ((200, [token(" a")] * 31), "repeated one token"),
            ((200, [*[token(" a")] * 100, line(error="token repeat limit")]), "repeated one token"),
            ((200, [token("a"), line(done=True, eval_count=4, prompt_eval_count=20)]), "cut the prompt"),
        ],
    )
    def test_a_faulty_stream_fails_that_request_alone(self, server, answer, words):
        with driven(f"ollama:timeout={1 if words == 'stalled' else 60}", "m", p=40) as driver:
            server.timed = lambda _: answer
            with pytest.raises(RunFailed, match=words):
                driver.run()
            server.timed = sound
            assert driver.run().new_tokens == 4

    def test_a_prompt_that_ends_early_or_loops_is_replaced(self, server):
        faults = iter([lambda body: (200, [token("a"), done(body, 2)]), lambda _: (200, [token(" a")] * 31)])
        server.timed = lambda body: next(faults, sound)(body)
        with driven("ollama", "m", p=40, n=50) as driver:
            assert driver.run().new_tokens == 50
        prompts = [body["prompt"] for path, body, _ in server.requests if path == "/api/generate" and wanted(body) > 1]
        assert len(set(prompts)) == len(prompts) == 3

    def test_chunks_cached_tokens_and_the_servers_rates(self, server):
        figures = {"prompt_eval_cached_count": 10, "prompt_eval_duration": 2e9, "eval_duration": 3e9}
        server.timed = lambda body: (200, [line(thinking="hm"), token("b c d"), done(body, **figures)])
        with driven("ollama", "m", p=40, n=4) as driver:
            sample = driver.run()
        assert (sample.prompt_tokens, sample.new_tokens, len(sample.arrivals_s)) == (30, 4, 2)
        assert (sample.figures["server_prefill_tok_s"], sample.figures["server_decode_tok_s"]) == (15, 1)

    @pytest.mark.parametrize(
        ("adds_bos", "text", "sent"),
        [(True, "<bos>a", "a"), (True, "a", "a"), (False, "a", "<bos>a"), (False, "<bos>a", "<bos>a")],
    )
    def test_gemma4_gets_one_bos(self, server, adds_bos, text, sent):
        server.metadata = {"general.architecture": "gemma4", "tokenizer.ggml.add_bos_token": adds_bos}
        server.metadata["gemma4.attention.shared_kv_layers"] = 20
        with driven("ollama", "m") as driver:
            driver.run(text)
            assert server.requests[-1][1]["prompt"] == sent
            assert driver.facts.skips_shared_layers is False

    @pytest.mark.parametrize(("gpu_bytes", "device"), [(0, "cpu"), (40, "cpu+gpu"), (100, "gpu")])
    def test_the_device(self, server, gpu_bytes, device):
        server.tags[0]["size_vram"] = gpu_bytes
        with driven("ollama", "m") as driver:
            driver.run()
            assert driver.facts.device == device

    def test_the_best_gemma_is_a_local_e2b_or_else_the_smallest(self, server):
        assert find_gemma() == ("0.24.0", None)
        for name, size, more, best in [
            ("gemma4:31b-cloud", 1, {"remote_host": "elsewhere"}, None),
            ("gemma4:31b", 20, {}, "gemma4:31b"),
            ("gemma4:e4b", 9, {}, "gemma4:e4b"),
            ("without-a-size", None, {}, "without-a-size"),
            ("gemma4:e2b-it-bf16", 10, {}, "gemma4:e2b-it-bf16"),
            ("gemma4:e2b", 11, {}, "gemma4:e2b"),
        ]:
            server.tags.append({"name": name, "size": size, "details": {"family": "gemma4"}, **more})
            assert find_gemma()[1] == best

    def test_another_kind_of_server_is_no_ollama(self, server):
        server.routes.clear()
        with pytest.raises(Unavailable, match="does not answer like Ollama"):
            find_gemma()
