"""`capacity` on servers. Nothing here depends on how fast this machine is: `benches/capacity_error.py` has that."""

import asyncio
import base64
import itertools
import json
import os
import signal
import threading
import time

import infer_prof
import pytest
from infer_prof import InferProfError, Interrupted
from infer_prof.commands.capacity import run, subject, traffic
from infer_prof.commands.capacity.prompts_file import read_prompts
from support import fake_server
from support.command import command
from support.peers import require_program
from support.reports import codes, prose
from testbed import llama_server, queue_server
from testbed import ollama as ollama_server

QUICK = {"seconds": 0.2, "prompt_tokens": 16, "new_tokens": 4, "slo": "ttft=60"}
FAST = {"prefill_s": 0.005, "step_s": 0.003}


@pytest.fixture(autouse=True)
def _short_set_up(monkeypatch):
    monkeypatch.setattr(subject, "_ALONE", 1)
    monkeypatch.setattr(subject, "_BURST_TOKENS", (12, 32))


def capacity(server, options="", **settings):
    return infer_prof.capacity(None, server.runtime + options, **QUICK | settings)


def timed(server, tokens=4):
    return [each for each in server.log if each.body["max_tokens"] == tokens]


def in_turn(*faults):
    """The set-up passes, with the request that is timed alone."""
    turns = itertools.chain([None], itertools.cycle(faults))
    return lambda served: next(turns) if served.body["max_tokens"] == 4 else None


@pytest.mark.slow
def test_two_servers_take_turns_and_their_slots_are_found(tmp_path):
    with queue_server.serve(slots=1) as one, queue_server.serve(slots=4) as four:
        report = infer_prof.capacity(None, [one.runtime, four.runtime], users=[1, 5], **QUICK)
    assert [(each["slots"], each["max_users"]) for each in report.data["capacity"]] == [(1, 5), (4, 5)]
    levels = report.data["levels"]
    order = [(each["runtime"], each["users"], each["most_in_flight"], each["errors"]) for each in levels]
    assert order == [(server.runtime, users, users, 0) for users in (1, 5) for server in (one, four)]
    # One slot gives 4 tokens in 50 ms, so five users can't be served in less than five times that.
    assert levels[2]["metrics"]["latency_s"]["mean"] > 0.2 and levels[2]["output_tok_s"] <= 80 + 4 / 0.2
    assert "-np" in report.data["capacity"][0]["reason"]
    prompts = [each.body["prompt"] for each in timed(one) + timed(four)]
    assert len({tuple(prompt.split()[:6]) for prompt in prompts}) == len(prompts)
    assert {len(prompt.split()) for prompt in prompts} == {16}
    report.save(tmp_path / "load.zip")
    assert infer_prof.verify(tmp_path / "load.zip").data["status"] == "ok"


@pytest.mark.slow
def test_a_rate_is_timed_from_when_each_request_was_due():
    with queue_server.serve(slots=1) as server:
        report = capacity(server, rate=100, slo="ttft=0.1")
    (level,) = report.data["levels"]
    assert (level["requests"], level["errors"], level["is_saturated"]) == (20, 0, True)
    # The last is due within 0.2 s, and waits for 19 others of 50 ms.
    assert level["metrics"]["ttft_s"]["max"] > 19 * 0.05 - 0.2
    assert level["metrics"]["ttft_s"]["p95"] and level["metrics"]["ttft_s"]["p99"] is None
    assert report.data["capacity"][0]["max_rate"] is None


@pytest.mark.slow
def test_a_client_that_falls_behind_counts_its_delay_and_takes_the_blame(monkeypatch):
    def slowly(*fields, make=traffic.Question):
        time.sleep(0.03)
        return make(*fields)

    monkeypatch.setattr(traffic, "Question", slowly)
    with queue_server.serve(slots=64, **FAST) as server:
        report = capacity(server, rate=100, slo="ttft=0.1")
    (level,) = report.data["levels"]
    assert level["requests"] == 20 and level["metrics"]["ttft_s"]["max"] > 20 * 0.03 - 0.2 - 0.03
    assert report.data["capacity"][0]["cause"] == "client" and "client_lag" in codes(report)


@pytest.mark.slow
def test_the_search_finds_and_confirms_the_most_that_a_server_admits():
    def admit_three(served):
        return 429 if lines[-1].endswith("4 users") and served.body["max_tokens"] == 4 else None

    with queue_server.serve(slots=8, fault=admit_three, **FAST) as server:
        report = capacity(server, progress=(lines := []).append)
    (found,) = report.data["capacity"]
    assert [level["users"] for level in report.data["levels"]] == [1, 2, 4, 3, 3]
    assert (found["max_users"], found["is_confirmed"], found["cause"]) == (3, True, "errors")
    assert "Holds 3 users, confirmed" in prose(report)


@pytest.mark.slow
def test_faults_are_counted_by_kind_and_never_timed():
    with queue_server.serve(slots=64, fault=in_turn(None, 429, "cut", "error", 307), **FAST) as server:
        report = capacity(server, rate=100)
    (level,) = report.data["levels"]
    assert level["outcomes"].keys() == {"ok", "refused", "cut", "failed"}
    assert level["requests"] == 20 == level["errors"] + len(level["metrics"]["ttft_s"]["samples"])
    assert level["goodput_req_s"] == pytest.approx(level["outcomes"]["ok"] / 0.2)
    assert {each["answer"]["new_tokens"] for each in level["records"] if each["answer"]} == {4}
    assert not level["meets_slo"] and "failed_requests" in codes(report)


@pytest.mark.slow
def test_a_stalled_server_cannot_hide_its_users():
    with queue_server.serve(slots=8, fault=in_turn("hang"), **FAST) as server:
        report = capacity(server, ",timeout=1", users=2)
    (level,) = report.data["levels"]
    assert (level["outcomes"], level["output_tok_s"], report.data["status"]) == ({"unfinished": 2}, 0, "failed")
    assert level["metrics"]["ttft_s"] is None and level["missing"]["ttft_s"]


def test_a_server_that_goes_away_keeps_its_levels_and_one_that_is_absent_says_so():
    with queue_server.serve(**FAST) as server:

        def leave(line):
            if line.startswith("Level 2"):
                server.stop()

        runtimes = [server.runtime, f"openai:url=http://{ollama_server.free_address()}/v1"]
        report = infer_prof.capacity(None, runtimes, users=[1, 2], progress=leave, **QUICK)
    assert [level["users"] for level in report.data["levels"]] == [1] and "server_lost" in codes(report)
    assert "Can't reach" in report.data["capacity"][1]["reason"]
    status, out, _ = command("capacity", "-r", runtimes[1])
    assert status == 1 and "Start the server" in out


@pytest.mark.skipif(os.name == "nt", reason="it sends a signal")
def test_an_interrupt_closes_every_stream_and_keeps_the_finished_levels():
    hung = []

    def hang_at_level_2(served):
        if lines[-1].startswith("Level 2"):
            hung.append(served)
            if len(hung) == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return "hang"
        return None

    with queue_server.serve(fault=hang_at_level_2, **FAST) as server:
        with pytest.raises(Interrupted) as raised:
            capacity(server, users=[1, 3], progress=(lines := []).append)
        deadline = time.monotonic() + 20
        while any(each.is_open for each in hung):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    data = raised.value.report.data
    assert (data["status"], [level["users"] for level in data["levels"]], len(hung)) == ("interrupted", [1], 3)


def test_ranges_a_shared_prefix_and_a_login_within_a_running_loop():
    async def in_a_notebook():
        lengths = {"prompt_tokens": "10-40", "new_tokens": (3, 5)}
        runtime = server.runtime.replace("//", "//me:secret@")
        return infer_prof.capacity(None, runtime, rate=150, shared_prefix=20, **QUICK | lengths)

    with queue_server.serve(slots=64, **FAST) as server:
        report = asyncio.run(in_a_notebook())
    sent = [each for each in server.log if 3 <= each.body["max_tokens"] <= 5]
    words = [each.body["prompt"].split() for each in sent]
    assert len({tuple(each[:20]) for each in words}) == 1 and len({tuple(each) for each in words}) == len(words)
    assert len(lengths := {len(each) - 20 for each in words}) > 5 and lengths <= set(range(10, 41))
    assert {each.body["max_tokens"] for each in sent} == {3, 4, 5} and "cache_prompt" not in sent[0].body
    assert all(base64.b64encode(b"me:secret").decode() in each.head for each in sent)
    assert "secret" not in json.dumps(report.data)


def test_own_prompts_and_the_key_are_sent_and_stay_out_of_the_report(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-key-of-this-test")
    (path := tmp_path / "prompts.txt").write_text("The merger closes on Friday\nLay off the Oslo office\n")
    with queue_server.serve(slots=64, fault=in_turn(None, 400), **FAST) as server:
        report = capacity(server, ",api=chat", rate=50, prompts=path, prompt_tokens=None)
    sent = [each.body["messages"][0]["content"] for each in timed(server)]
    assert {text.partition("\n")[2] for text in sent} == set(path.read_text().splitlines())
    assert len(set(sent)) == len(sent) and all("Bearer sk-key-of-this-test" in each.head for each in timed(server))
    saved = json.dumps(report.data)
    assert "answered 400" in saved and not [word for word in ("merger", "Oslo", "sk-key") if word in saved]


@pytest.mark.slow
def test_a_window_closes_before_the_report_outgrows_its_limit(monkeypatch):
    monkeypatch.setattr(run, "_READS_A_LEVEL", 100)
    with queue_server.serve(**FAST) as server:
        report = capacity(server, users=1, seconds=600)
    assert report.data["levels"][0]["window_s"] < 60 and "short_window" in codes(report)


def test_a_stream_may_come_byte_by_byte_and_stay_open():
    last = b'data: {"choices": [{"text": "b", "finish_reason": "length"}]}\r\n\r\n'
    parts = [*(bytes([byte]) for byte in b'data: {"choices": [{"text": "a"}]}\r\n\r\n'), last, b"data: [DONE]\n\n"]
    with fake_server.serve({"/completions": lambda _: (200, [*parts, fake_server.HANG])}) as server:
        server.runtime = f"openai:url={server.url},model=m,timeout=20"
        (level,) = capacity(server, users=1, new_tokens=2).data["levels"]
    assert level["requests"] > 0 == level["errors"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffOne, é\r\n\r\n  \r\nTwo\r\n"),
        ("p.jsonl", '\ufeff{"prompt": "One, é"}\r\n\r\n{"text": "Two", "id": 2}\r\n{"prompt": ""}'),
        ("p.json", '["One, é", {"prompt": "Two"}]'),
        ("p.csv", "\ufeffid;Text\r\n1;One, é\r\n;\r\n2;Two\r\n"),
        ("p.CSV", '\ufeffid, Prompt\r\n1,"One, é"\r\n,\r\n\r\n2,Two\r\n'),
        ("p.txt", " One, é \nTwo\t"),
        ("p.csv", 'id, prompt\n1, "One, é"\n2, Two \n'),
        ("p.csv", "sep=;\r\nid;prompt\r\n1;One, é\r\n2;Two"),
        ("p.tsv", "id\tprompt\n1\tOne, é\n2\tTwo\n"),
        ("p.json", '{"Prompt": "One, é"}\n{"TEXT": "Two"}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_prompts_file_as_people_save_it(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_prompts(tmp_path / name) == ["One, é", "Two"]


def test_a_long_prompt_fits_in_a_table_and_a_broken_record_is_named_by_its_line(tmp_path):
    (tmp_path / "p.csv").write_text("prompt\n" + "word " * 50_000 + "end")
    assert list(map(len, read_prompts(tmp_path / "p.csv"))) == [250_003]
    (tmp_path / "p.jsonl").write_text('{"prompt": "One"}\n\n{"prompt": Two}\n')
    with pytest.raises(InferProfError, match="line 3 column 12"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--users 1 --rate 1", "Both --users and --rate"),
        ("--users 4097", "from 1 to 4096"),
        ("--users " + ",".join(map(str, range(1, 66))), "limit is 64"),
        ("--rate 1,fast", "Rate must be a positive number"),
        ("--rate nan", "Rate must be a positive number"),
        ("--rate 2001", "at most 2000"),
        ("--rate 0.01", "gives no request in 20 s"),
        ("--seconds 3601", "at most 3600"),
        ("--slo 2", "as in --slo ttft="),
        ("--slo tfft=2", "Did you mean ttft"),
        ("--slo ttft=200ms", "in seconds"),
        ("--slo ttft=1,ttft=2", "given twice"),
        ("-p 64,128", "a range such as"),
        ("-n 9-3", "from 9 to"),
        ("-r native", "loads a server"),
        ("--device abacus", "Unknown device"),
        ("--prompts empty.txt -p 8", "Both --prompts"),
        ("--prompts empty.txt", "holds no prompt"),
        ("--prompts absent.txt", "Can't read"),
        ("--prompts broken.jsonl", "no sound .jsonl"),
        ("--prompts comma.csv", "record 1 has more fields"),
        ("--prompts other.jsonl", "Record 1 of other.jsonl has no prompt"),
    ],
)
def test_bad_input_is_refused_before_any_request(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comma.csv").write_text("prompt\nOne, two")
    for name, content in {"empty.txt": "\n \n", "broken.jsonl": "{", "other.jsonl": '{"question": "a"}'}.items():
        (tmp_path / name).write_text(content)
    status, out, err = command("capacity", "-r", "ollama", *flags.split())
    assert (status, out) == (2, "") and words in err


def test_a_server_must_be_named():
    with pytest.raises(InferProfError, match="-r ollama"):
        infer_prof.capacity("./model")


REAL = QUICK | {"prompt_tokens": 10, "seconds": 0.1}


def holds_its_slots(report, slots, setting):
    (level,), (found,) = report.data["levels"], report.data["capacity"]
    assert (found["slots"], level["errors"], level["most_in_flight"]) == (slots, 0, slots + 1) and setting in found[
        "reason"
    ]
    answers = [each["answer"] for each in level["records"]]
    assert {(each["prompt_tokens"] in range(9, 13), each["new_tokens"]) for each in answers} == {(True, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 4])
def test_a_real_llama_server(slots, smollm2_gguf):
    with llama_server.serve(require_program("llama-server"), smollm2_gguf("q8_0"), slots) as url:
        holds_its_slots(infer_prof.capacity(None, f"openai:url={url}", users=slots + 1, **REAL), slots, "-np")


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 4])
def test_a_real_ollama(slots, smollm2_gguf, tmp_path):
    places = ollama_server.free_address(), tmp_path / "store", tmp_path
    with ollama_server.serve(require_program("ollama"), *places, OLLAMA_NUM_PARALLEL=str(slots)) as ollama:
        tag = ollama.create("smol", smollm2_gguf("q8_0"))
        report = infer_prof.capacity(tag, f"ollama:host={ollama.host}", users=slots + 1, threads=1, **REAL)
    holds_its_slots(report, slots, "OLLAMA_NUM_PARALLEL")
