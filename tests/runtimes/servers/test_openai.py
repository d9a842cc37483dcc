import itertools
import json
import time

import infer_prof
import pytest
from infer_prof.runtimes.protocol import RunFailed, Unavailable
from infer_prof.runtimes.servers import endpoint
from support import fake_server
from support.fake_server import DROP, HANG
from support.reports import prose
from support.runtimes import driven
from testbed.ollama import free_address

KEY = "sk-a-secret-for-this-test"
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def text(piece, finish=None):
    return event(choices=[{"text": piece, "finish_reason": finish}])


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


def usage(body, new_tokens=None, **more):
    """Counts a token a word, and BOS."""
    prompt = body.get("prompt") or body["messages"][0]["content"]
    count = len(prompt.split()) + 1 if isinstance(prompt, str) else len(prompt)
    counts = {"prompt_tokens": count, "completion_tokens": new_tokens or body["max_tokens"], **more}
    return event(choices=[], usage=counts)


def sound(body):
    return 200, [*[text(" a")] * body["max_tokens"], text("", "length"), usage(body), DONE]


@pytest.fixture
def server(monkeypatch):
    """Answers soundly, but with `server.timed(body)` when more than one token is asked for."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def complete(body):
        return (server.timed if body["max_tokens"] > 1 else sound)(body)

    routes = {"/v1/models": lambda _: (200, {"data": [{"id": "m"}]})}
    with fake_server.serve(routes | dict.fromkeys(("/v1/completions", "/v1/chat/completions"), complete)) as server:
        server.timed, server.runtime = sound, f"openai:url={server.url}/v1"
        yield server


def test_a_request_is_greedy_uncached_and_of_the_wanted_length(server):
    with driven(server.runtime, p=40, n=5) as driver:
        sample = driver.run()
    assert (sample.prompt_tokens, sample.new_tokens, len(sample.arrivals_s), sample.warnings) == (40, 5, 5, {})
    _, body, headers = server.requests[-1]
    wanted = {"model": "m", "temperature": 0, "ignore_eos": True, "cache_prompt": False, "max_tokens": 5}
    assert wanted.items() <= body.items()
    assert "Authorization" not in headers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([text("a"), text("b")], "cut short"),
        ([text("a"), DONE], "cut short"),
        ([text("a"), DROP], "cut short"),
        ([text("a"), event(error={"message": "out of KV blocks"}), DONE], "reported an error: out of KV blocks"),
        ([text("a"), b'error: {"message": "slot lost"}\n\n'], "reported an error: slot lost"),
        ([text("a"), b'{"error": "runner died"}\n'], "reported an error: runner died"),
        ([text("a"), b"data: <html>\n\n"], "no JSON object"),
        ([text("a"), HANG], "stalled"),
        ([text("a"), *[b": ping\n\n", 0.05] * 400], "stalled"),
        ([text("a"), *[text(""), 0.05] * 400], "stalled"),
        ([*[b"event: ping\ndata: {}\n\n", 0.05] * 400], "stalled"),
        ([text("a"), b'event: error\ndata: {"message": "engine died"}\n\n'], "reported an error: engine died"),
        ([text("a"), b"event: error\ndata: engine died\n\n"], "reported an error: engine died"),
        ([text("a"), text("", "error"), DONE], "finish reason error"),
        ([text("a"), text("", "abort"), DONE], "finish reason abort"),
        ([b'{"choices": [{"text": "all at once"}]}'], "without streaming"),
        ([b"data: " + b"[" * 100_000 + b"\n"], "no JSON object"),
        ([event(choices=7)], "does not allow.*choices"),
        ([event(choices=["a"])], "does not allow.*choices.0"),
        ([event(choices=[{"delta": "a"}])], "does not allow.*delta"),
        ([text("a", "length"), event(usage=[1])], "does not allow.*usage"),
        ([text("a", "length"), event(usage={"completion_tokens": -4})], "does not allow.*completion_tokens"),
        ([text("a", "length"), event(timings={"prompt_ms": float("inf")})], "does not allow.*prompt_ms"),
        ([text("a", "length"), event(system_fingerprint={"a": 1})], "does not allow.*system_fingerprint"),
        ([text("a", "length"), event(usage={"prompt_tokens": 9}, timings={"cache_n": 50})], "50 cached tokens in a"),
        (itertools.repeat(text("a")), "goes on far past the 4 tokens"),
        (itertools.repeat(b"a" * 2**16), "over 16 MiB"),
    ],
)
def test_a_faulty_stream_fails_that_request_alone(server, parts, words):
    with driven(f"{server.runtime},timeout={1 if words == 'stalled' else 60}") as driver:
        server.timed = lambda _: (200, parts)
        with pytest.raises(RunFailed, match=words):
            driver.run()
        server.timed = sound
        assert driver.run().new_tokens == 4


@pytest.mark.parametrize(
    "listing", [{"data": 7}, {"data": ["m"]}, {"data": [{"id": None}]}, {"data": [{"id": "\ud800"}]}]
)
def test_a_misshapen_list_of_models(server, listing):
    server.routes["/v1/models"] = lambda _: (200, listing)
    with pytest.raises(RunFailed, match=r"does not allow \(data"), driven(server.runtime):
        pass


def test_a_404_names_the_options_to_check(server):
    with pytest.raises(RunFailed, match=r"404: no such route.*/v1"), driven(f"openai:url={server.url},model=m"):
        pass


def test_no_server_is_skipped_without_showing_the_password():
    with pytest.raises(Unavailable, match="Can't reach") as raised, driven(f"openai:url=http://me:pw@{free_address()}"):
        pass
    assert "pw" not in str(raised.value)


def bench(server, options="", **settings):
    work = {"prompt_tokens": 8, "new_tokens": 4, "repeat": 1, "warmup": 0}
    return infer_prof.bench(runtimes=server.runtime + options, **work | settings)


@pytest.mark.slow
def test_only_the_tokens_between_the_two_instants_count(server, probes):
    def counted(piece, count, finish=None):
        return event(choices=[{"text": piece, "finish_reason": finish}], usage={"completion_tokens": count})

    parts = [counted("a b c", 3), 0.05, counted("d", 4), 0.05, counted("e f", 6, "length")]
    server.timed = lambda body: (200, [*parts, usage(body), DONE])
    report = bench(server, new_tokens=6)
    (run,) = report.runs
    first_s, *_, last_s = run["repeats"][0]["arrivals_s"]
    assert run["metrics"]["tpot_s"]["median"] == pytest.approx((last_s - first_s) / 3)
    assert "coalesced_tokens" in [warning["code"] for warning in report.warnings]
    assert run["metrics"]["prefill_tok_s"] is None


@pytest.mark.slow
def test_a_rate_that_cannot_be_known_is_null_and_the_page_says_why(server, probes):
    server.timed = lambda body: (200, [text("a b c"), 0.05, text("d e f", "length"), usage(body), DONE])
    report = bench(server, new_tokens=6)
    assert report.runs[0]["metrics"]["decode_tok_s"] is None
    assert "has no decode rate. The server counts more tokens than it sent chunks" in prose(report)


@pytest.mark.slow
@pytest.mark.parametrize("heartbeat", [text(""), text(" "), delta(), event(choices=[]), b"event: ping\ndata: 1\n\n"])
def test_a_heartbeat_is_no_first_token(server, heartbeat):
    server.timed = lambda body: (200, [heartbeat, 0.1, *sound(body)[1]])
    with driven(server.runtime) as driver:
        arrivals_s = driver.run().arrivals_s
    assert (len(arrivals_s), arrivals_s[0] >= 0.1) == (4, True)


def test_reasoning_that_is_counted_and_not_streamed(server):
    hidden = {"completion_tokens_details": {"reasoning_tokens": 7}}
    parts = [0.1, delta(content="a"), 0.05, delta(content="b"), 0.05, delta("length", content="c")]
    server.timed = lambda body: (200, [*parts, usage(body, **hidden), DONE])
    with driven(f"{server.runtime},api=chat", n=10) as driver:
        sample = driver.run()
    assert (sample.new_tokens, sample.decoded_tokens, "prefill_tok_s" in sample.missing) == (10, 2, True)


def test_a_connection_may_stay_open_after_the_end(server):
    server.timed = lambda body: (200, [*sound(body)[1], HANG])
    with driven(f"{server.runtime},timeout=20") as driver:
        assert [driver.run().new_tokens for _ in range(2)] == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("status", "after"), [(429, "7"), (503, "Wed, 21 Oct 2015 07:28:00 GMT"), (429, "soon")])
def test_a_busy_server_is_waited_for_outside_the_timing(server, monkeypatch, status, after):
    waits, busy = [], iter([(status, [0.5, b"busy"], ("Retry-After", after))] * 2)
    server.timed = lambda body: next(busy, None) or sound(body)
    with driven(server.runtime) as driver:
        monkeypatch.setattr(endpoint.time, "sleep", waits.append)
        start_s = time.perf_counter()
        assert driver.run().arrivals_s[-1] < time.perf_counter() - start_s - 1
        assert waits == {"7": [7, 7], "soon": [1, 2]}.get(after, [0, 0])
        server.timed = lambda _: (status, {"error": "full"}, ("Retry-After", after))
        with pytest.raises(RunFailed, match=r"full.*less busy"):
            driver.run()
    assert len(waits) == 2 + 4


@pytest.mark.parametrize(
    "refused", ["ignore_eos", "cache_prompt", "temperature", "max_tokens", "continuous_usage_stats"]
)
def test_each_field_is_negotiated_alone(server, refused):
    def picky(body):
        if f'"{refused}"' in json.dumps(body):
            return 400, {"error": {"message": "unknown field"}}
        return sound(body | {"max_tokens": body.get("max_completion_tokens", body.get("max_tokens"))})

    server.routes["/v1/completions"] = picky
    with driven(server.runtime) as driver:
        assert driver.run().new_tokens == 4
        settings, body = driver.facts.settings, server.requests[-1][1]
    assert body.keys() >= {"ignore_eos", "cache_prompt", "temperature", "stream_options"} - {refused}
    assert body.keys() == {"model", "prompt", "stream", settings["limit_field"], *settings["request_fields"]}
    assert settings["request_fields"].items() <= body.items()


def test_a_template_that_may_be_cached_gives_no_prefill_rate(server):
    def wrapped(body, **more):
        return 200, [0.01, *sound(body)[1][:-2], usage(body | {"prompt": body["prompt"] + " t" * 30}, **more), DONE]

    server.routes["/v1/completions"] = wrapped
    with driven(server.runtime, p=100, n=1) as driver:
        assert "Use -p 800 or more" in driver.run().missing["prefill_tok_s"]
        server.routes["/v1/completions"] = lambda body: wrapped(body, prompt_tokens_details={"cached_tokens": 25})
        sample = driver.run()
    assert (sample.prompt_tokens, sample.missing) == (75, {})


def test_a_read_may_end_anywhere_and_a_token_may_be_empty_or_a_line_separator(server):
    def dribble(body):
        data = b": hello\n\n" + text("é\u2028\x85") + text("") + text("😀", "length") + usage(body) + DONE
        return 200, [bytes([byte]) for byte in data.replace(b"\n", b"\r\n")]

    server.timed = dribble
    with driven(server.runtime, n=3) as driver:
        assert len(driver.run().arrivals_s) == 3


def test_the_first_token_is_no_role_chunk_but_may_be_reasoning(server):
    parts = [delta(role="assistant", content=""), 0.1, delta(reasoning_content="so"), delta(content="a")]
    server.timed = lambda body: (200, [*parts, delta("length"), usage(body), DONE])
    with driven(f"{server.runtime},api=chat", n=2) as driver:
        arrivals_s = driver.run().arrivals_s
    assert len(arrivals_s) == 2
    assert arrivals_s[0] >= 0.1


def test_cached_tokens_do_not_count_and_server_rates_use_our_definitions(server):
    timings = event(choices=[], timings={"prompt_n": 10, "cache_n": 30, "prompt_ms": 500, "predicted_ms": 300})
    server.timed = lambda body: (200, [*sound(body)[1][:-1], timings, DONE])
    with driven(server.runtime, p=40, n=4) as driver:
        sample = driver.run()
        server.timed = lambda body: (
            200,
            [text("a", "length"), usage(body, prompt_tokens_details={"cached_tokens": 16})],
        )
        assert driver.run().prompt_tokens == 24
    assert sample.prompt_tokens == 10
    assert sample.figures == pytest.approx(
        {"server_ttft_s": 0.5, "server_prefill_tok_s": 20, "server_tpot_s": 0.1, "server_decode_tok_s": 10}
    )


def test_a_strict_server_gets_only_the_fields_that_it_knows(server):
    def strict(body):
        if body.keys() & {"ignore_eos", "stream_options"}:
            return 400, {"error": {"message": "unknown field"}}
        return 200, [text("a"), text("b c", "length"), DONE]

    server.routes["/v1/completions"] = strict
    with driven(server.runtime, n=3) as driver:
        sample = driver.run()
        assert driver.facts.settings["request_fields"].keys().isdisjoint({"ignore_eos", "stream_options"})
    assert sample.new_tokens == 3
    assert "no_usage" in sample.warnings
    assert "prefill_tok_s" in sample.missing


def test_a_local_model_gives_ids_with_one_bos(server, tiny_gemma4):
    with driven(server.runtime, tiny_gemma4, p=20) as driver:
        assert driver.run().prompt_tokens == 20
    prompt = server.requests[-1][1]["prompt"]
    assert (len(prompt), prompt[0]) == (20, 2)
    assert prompt[1] != 2


@pytest.mark.slow
def test_the_key_is_sent_but_never_reported(server, monkeypatch, tmp_path, probes):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    answers = iter([(401, {"error": {"message": f"Incorrect API key: {KEY}"}})])
    server.timed = lambda body: next(answers, None) or sound(body)
    report = infer_prof.bench(runtimes=server.runtime, prompt_tokens=8, new_tokens=2, repeat=2, warmup=0)
    report.save(tmp_path / "run.json")
    (run,) = report.runs
    assert (run["status"], len(run["repeats"]), len(run["failures"])) == ("ok", 1, 1)
    assert server.requests[-1][2]["Authorization"] == f"Bearer {KEY}"
    assert "Incorrect API key" in run["failures"][0]
    assert KEY not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(("workload", "words"), [({"b": 2}, "-b"), ({"d": 8}, "-d")])
def test_a_batch_or_a_depth_is_refused(server, workload, words):
    with pytest.raises(Unavailable, match=words), driven(server.runtime, **workload):
        pass


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "needs the server's address"),
        (":url=127.0.0.1/v1", "http://"),
        (":url=http://127.0.0.1:port", "no URL"),
        (":url=http://127.0.0.1,timeout=0", "above 0"),
        (f":url=http://127.0.0.1,key_env={KEY}", "name of an environment variable"),
        (":url=http://127.0.0.1:9,key_env=\ud800", "key_env must be the name"),
    ],
)
def test_bad_options(options, words, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises(infer_prof.InferProfError, match=words) as raised, driven(f"openai{options}"):
        pass
    assert KEY not in str(raised.value)
