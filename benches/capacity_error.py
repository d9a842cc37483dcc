"""`capacity` against a scripted server's own log, and against aiperf on a scripted server or a llama-server.

python benches/capacity_error.py truth
python benches/capacity_error.py peer --aiperf PROGRAM --tokenizer FOLDER [--gguf FILE]
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import infer_prof
import numpy as np
from testbed import llama_server, queue_server

DELAYS = {"prefill_s": 0.1, "step_s": 0.01}
NAMES = ("ttft_s", "tpot_s", "latency_s", "output_tok_s")


def ours(runtime, tokens, **load):
    """The means, which every tool defines alike, and the whole record."""
    data = infer_prof.capacity(None, runtime, prompt_tokens=tokens, new_tokens=tokens, **load).data
    (level,) = data["levels"]
    assert not level["errors"], level["outcomes"]
    return [*(level["metrics"][name]["mean"] for name in NAMES[:3]), level["output_tok_s"]], data


def row(title, found, wanted):
    cells = (f"{a:.4g} / {b:.4g} ({a / b - 1:+.1%})" for a, b in zip(found, wanted, strict=True))
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def truth(seconds, tokens):
    """Users' figures follow from the script alone. Those of a rate come from the server's log."""
    service_s = DELAYS["prefill_s"] + (tokens - 1) * DELAYS["step_s"]
    for slots, users, rate in ((1, 1, None), (1, 4, None), (4, 4, None), (4, 8, None), (1, None, 2), (4, None, 8)):
        with queue_server.serve(slots=slots, **DELAYS) as server:
            found, data = ours(server.runtime, tokens, users=users, rate=rate, seconds=seconds)
        if users:
            latency_s = service_s * max(users / slots, 1)
            ttft_s = latency_s - service_s + DELAYS["prefill_s"]
            wanted = ttft_s, DELAYS["step_s"], latency_s, users * tokens / latency_s
        else:
            wanted = logged(server, data)
        load = f"{users} users" if users else f"{rate} req/s"
        row(f"{slots} slots, {load}: found {data['capacity'][0]['slots']}", found, wanted)


def logged(server, data):
    (level,), alone = data["levels"], len(data["servers"][0]["alone"])
    records = level["records"]
    served = [each for each in server.log if each.body["max_tokens"] > 1][alone : alone + len(records)]
    start_s = served[0].came_s - records[0]["due_s"]
    own = np.array([np.subtract(each.tokens_s, each.came_s) for each in served if each.came_s >= start_s])
    every_s = np.concatenate([each.tokens_s for each in served]) - start_s
    tok_s = ((every_s >= 0) & (every_s < level["window_s"])).sum() / level["window_s"]
    return own[:, 0].mean(), np.diff(own).mean(), own[:, -1].mean(), tok_s


@contextmanager
def aiperf(arguments, url, users, seconds):
    """It has begun to send when the block starts. Its records are in the list when the block has ended."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {"model": "m", "url": url.removesuffix("/v1"), "endpoint-type": "completions", "concurrency": users}
        flags |= {"tokenizer": arguments.tokenizer, "artifact-dir": folder}
        flags |= dict.fromkeys(("isl", "osl"), arguments.tokens)
        flags |= {"benchmark-duration": seconds, "ui": "none", "workers-max": 1, "export-level": "records"}
        flags |= {"extra-inputs": json.dumps({"ignore_eos": True, "cache_prompt": False, "temperature": 0})}
        flags["connection-reuse-strategy"] = "never"
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        words += ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
        with subprocess.Popen([arguments.aiperf, "profile", *words], stdout=subprocess.PIPE, text=True) as process:
            assert any(re.search(r"Phase profiling.* started", line) for line in process.stdout)
            yield (records := [])
            said = process.stdout.read()
        assert process.returncode == 0, said
        records += map(json.loads, Path(folder, "profile_export.jsonl").read_text().splitlines())


def theirs(records, tokens, start_s, end_s):
    """Its means over the requests that began in our window, and the tokens that it got in that window."""
    names = ("time_to_first_token", "inter_token_latency", "request_latency")
    if failed := [each for each in records if not each["metrics"].keys() >= set(names)]:
        print(f"aiperf has no times for {len(failed)} of {len(records)} requests: {failed[0].get('error')}")
        records = [each for each in records if each not in failed]
    began_s = np.array([each["metadata"]["request_start_ns"] / 1e9 for each in records])
    times_s = np.array([[each["metrics"][name]["value"] / 1e3 for name in names] for each in records])
    assert began_s.max() > end_s, "aiperf ended before our window did: raise --spare"
    tokens_s = np.linspace(began_s + times_s[:, 0], began_s + times_s[:, 2], tokens)
    tok_s = ((tokens_s >= start_s) & (tokens_s < end_s)).sum() / (end_s - start_s)
    return *times_s[(began_s >= start_s) & (began_s < end_s)].mean(axis=0), tok_s


def peer(arguments):
    """Both load the server at once, with half of the users each, so that a machine's drift meets both alike."""
    for slots, users in (map(int, case.split(":")) for case in arguments.cases):
        real = arguments.gguf and llama_server.serve("llama-server", arguments.gguf, slots)
        with real or queue_server.serve(slots=slots, **DELAYS) as server:
            together(arguments, server if real else server.url, users // 2, f"{slots} slots, {users} users")


def together(arguments, url, users, title):
    started = {}

    def start_aiperf(line):
        if line.startswith("Level"):
            started["records"] = stack.enter_context(aiperf(arguments, url, users, arguments.seconds + arguments.spare))
            started["at_s"] = time.time()

    with ExitStack() as stack:
        load = {"users": users, "seconds": arguments.seconds, "slo": "ttft=60", "progress": start_aiperf}
        found, data = ours(f"openai:url={url}", arguments.tokens, **load)
    start_s = started["at_s"] - data["levels"][0]["records"][0]["due_s"]
    wanted = theirs(started["records"], arguments.tokens, start_s, start_s + arguments.seconds)
    row(f"{title}, {data['levels'][0]['requests']} requests of ours", found, wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("against", choices=("truth", "peer"))
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--tokens", type=int, default=32, help="of a prompt, and of an answer")
    parser.add_argument("--spare", type=float, default=15, help="the seconds that aiperf runs for longer")
    parser.add_argument("--cases", nargs="+", default=["1:4", "4:8"], metavar="SLOTS:USERS")
    for name in ("--aiperf", "--tokenizer", "--gguf"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    print(f"| ours / theirs | {' | '.join(NAMES)} |")
    truth(arguments.seconds, arguments.tokens) if arguments.against == "truth" else peer(arguments)


if __name__ == "__main__":
    main()
