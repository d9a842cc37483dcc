import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from infer_prof import Report, cli
from infer_prof.cli import parser
from infer_prof.commands.registry import COMMANDS
from support import pages
from testbed.ollama import free_address

SMALL = ["-p", "16", "-n", "3", "--repeat", "2"]
COMMAND = [sys.executable, "-m", "infer_prof"]


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_address())

    def run(*args):
        return cli.main([str(arg) for arg in args]), *capsys.readouterr()

    return run


def imported_by(*args):
    code = (
        f"import sys, infer_prof.cli\ntry: infer_prof.cli.main({args!r})\nfinally: print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


@pytest.mark.parametrize("args", [["--help"], ["kv", "--help"]])
def test_help_imports_no_library(args):
    assert not imported_by(*args) & {"numpy", "pydantic", "rich", "httpx", "scipy", "torch", "infer_prof._core"}


@pytest.mark.slow
def test_the_main_job_imports_no_torch(tiny_gemma4, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", free_address())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not imported_by("gemma", str(tiny_gemma4), *SMALL) & {"torch", "transformers", "llama_cpp"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_examples_that_parse(run, command):
    status, out, _ = run(command, "--help")
    examples = [shlex.split(line)[1:] for line in out.split("Examples:")[1].strip().splitlines()]
    assert status == 0
    assert {parser.parse(example)[0] for example in examples} == {command}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["gemma", "profile", "bench"])
def test_json_is_alone_on_stdout_and_equals_the_files(run, tiny_llama, tmp_path, command):
    status, out, err = run(command, tiny_llama, *SMALL, "--json", "-o", tmp_path / "a.json", "-o", tmp_path / "b.json")
    assert status == 0
    assert json.loads(out) == Report.load(tmp_path / "a.json").data == Report.load(tmp_path / "b.json").data
    assert json.loads(out)["kind"] == command
    assert "repeat 2 of 2" in err


@pytest.mark.slow
def test_flags_reach_the_run(run, tiny_llama):
    flags = shlex.split("-p 5,6 -n 2 -d 3 -b 2 -t 1 --repeat 1 --warmup 2 --weights f16")
    data = json.loads(run("bench", tiny_llama, *flags, "--random-weights", "--json")[1])
    keys = ("prompt_tokens", "new_tokens", "depth", "batch", "threads_used", "weights", "random_weights")
    assert [[each["settings"][key] for key in keys] for each in data["runs"]] == [
        [length, 2, 3, 2, 1, "f16", True] for length in (5, 6)
    ]
    assert (len(data["runs"][0]["repeats"]), len(data["runs"][0]["warmups"])) == (1, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_the_same_in_any_usual_encoding(run, tiny_llama, tmp_path, encoding):
    (tmp_path / "prompt").write_bytes("café\r\nau lait".encode(encoding))
    _, out, _ = run(
        "bench", tiny_llama, "--prompt-file", tmp_path / "prompt", "--repeat", "1", "--keep-prompt", "--json"
    )
    assert json.loads(out)["settings"]["prompt"] == "café\nau lait"


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["gemma", "./absent\x1b[2J"], "no file or folder ./absent\\x1b[2J"),
        (["profile"], "needs MODEL"),
        (["gemma", "MODEL", "--prompt", ""], "prompt is empty"),
        (["profile", "MODEL", "--prompt-file", "absent.txt"], "Can't read absent.txt"),
        (["profile", "MODEL", "-r", "troch"], "Did you mean torch"),
        (["bench", "MODEL", "-p", "0"], "Prompt tokens must be"),
        (["bench", "MODEL", "-o", "absent/run.json"], "folder does not exist"),
        (["bench", "MODEL", "--torch-matrix", "eagr"], "eager"),
        (["machine", "-t", "0"], "Threads must be"),
        ([], "Missing command"),
        (["gema"], "Did you mean 'gemma'?"),
        (["--verison"], "Did you mean '--version'?"),
        (["--json", "machine"], "--json belongs after the command"),
        (["--completion", "bsh"], "Did you mean bash?"),
        (["diff", "--fail-abov=3"], "Did you mean '--fail-above'?"),
        (["bench", "MODEL", "-threads", "2"], "'--threads': 'hreads' is not"),
        (["bench", "MODEL", "--weights", "q8-0"], "q8_0"),
        (["bench", "MODEL", "-px"], "'x' is not a whole number"),
        (["gemma", "MODEL", "--prompt", "two", "words"], "extra argument (words)"),
        (["report", "--", "--absent.json"], "Can't read --absent.json"),
    ],
)
def test_bad_input_gets_one_message_before_any_measuring(run, tiny_llama, args, said):
    status, out, err = run(*(tiny_llama if arg == "MODEL" else arg for arg in args))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert said in err


def test_no_successful_run_is_status_1_with_the_reason(run):
    status, out, _ = run("bench", "-r", "ollama:model=absent")
    assert status == 1
    assert "skipped" in out
    assert "ollama serve" in " ".join(out.split())


@pytest.mark.slow
def test_ctrl_c_saves_what_has_finished(tiny_llama, tmp_path):
    args = ["profile", tiny_llama, "-p", "64", "--repeat", "100000", "-o", tmp_path / "run.json"]
    with subprocess.Popen([*COMMAND, *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "repeat 3 of" in line)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in err) == (130, False)
    assert "Time by component" in out
    assert len(Report.load(tmp_path / "run.json").runs[0]["repeats"]) >= 2


@pytest.mark.slow
def test_an_ascii_terminal_gets_the_whole_page():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [*COMMAND, "report", pages.ROOT / "tests/saved/profile.json", "--full"]
    done = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert "The bottleneck is" in done.stdout.decode("ascii")
