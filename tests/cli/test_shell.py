"""The command as a shell meets it: pipes, terminals and completion."""

import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import infer_prof
import pytest
from infer_prof import Report, cli
from support.peers import require_program

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and terminal")

COMMAND = [sys.executable, "-m", "infer_prof"]
SAVED = Path(__file__).parents[1] / "saved" / "gemma.json"


@contextmanager
def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    yield write_end
    os.close(write_end)


def launch(*args, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.run([*COMMAND, *args], stdout=stdout, stderr=stderr, text=True, env=environment, timeout=120)


def test_version():
    assert launch("--version").stdout.split()[:2] == ["infer-prof", infer_prof.__version__]


@pytest.mark.slow
@pytest.mark.parametrize("args", [["--help"], ["--completion", "bash"], ["report", SAVED, "--json"]])
def test_a_closed_pipe_is_quiet(args):
    with closed_pipe() as pipe:
        done = launch(*args, stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.slow
def test_a_run_that_nobody_reads_is_still_saved(tiny_llama, tmp_path):
    with closed_pipe() as pipe:
        done = launch("bench", tiny_llama, "-p", "8", "-n", "2", "-o", tmp_path / "run.json", stdout=pipe, stderr=pipe)
    assert done.returncode == 141
    assert len(Report.load(tmp_path / "run.json").runs[0]["repeats"]) == 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_stdout_is_one_message(tmp_path):
    with Path("/dev/full").open("w") as full:
        done = launch("report", SAVED, "-o", tmp_path / "run.json", stdout=full)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "Can't write to stdout: No space left" in done.stderr
    assert Report.load(tmp_path / "run.json").kind == "gemma"


def on_a_terminal(**variables):
    ours, theirs = os.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm-256color", **variables}
    with subprocess.Popen([*COMMAND, "report", SAVED], stdout=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux ends a terminal's output.
            while chunk := os.read(ours, 1 << 16):
                shown += chunk
    os.close(ours)
    return shown.decode()


def colours(text):
    codes = {code for style in text.split("\x1b[")[1:] for code in style.partition("m")[0].split(";")}
    return {code for code in codes if code.isdigit() and int(code) >= 30}


@pytest.mark.slow
def test_colour_is_for_terminals_that_want_it():
    assert colours(on_a_terminal())
    plain, piped = on_a_terminal(NO_COLOR="1"), launch("report", SAVED).stdout
    assert "bottleneck" in plain
    assert not colours(plain)
    assert "bottleneck" in piped
    assert "\x1b" not in piped


# Each is given the script's path and a line, and prints the line's completions.
_ASK = {
    # Where the script asks for file names, it is readline that gives them.
    "bash": 'compopt() { COMPREPLY=($(compgen -f -- "${COMP_WORDS[-1]}")); }; '
    'source "$0"; COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _infer_prof_completion infer-prof; '
    'printf "%s\\n" "${COMPREPLY[@]}"',
    "fish": "source $argv[1]; complete -C $argv[2]",
}


@pytest.fixture
def script(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)

    def write(shell):
        assert cli.main(["--completion", shell]) == 0
        (tmp_path / "script").write_text(capsys.readouterr().out)
        return tmp_path / "script"

    return write


@pytest.mark.slow
@pytest.mark.parametrize("shell", list(_ASK))
def test_completion_offers_commands_flags_and_files(shell, script, tmp_path):
    ask = [require_program(shell), "-c", _ASK[shell], script(shell)]
    (tmp_path / "run.json").touch()
    expected = {"ge": "gemma", "bench --threa": "--threads", "report ru": "run.json", "machine -o ru": "run.json"}
    for typed, completed in expected.items():
        done = subprocess.run([*ask, f"infer-prof {typed}"], capture_output=True, text=True, cwd=tmp_path)
        assert [line.partition("\t")[0] for line in done.stdout.splitlines()] == [completed], done.stderr


def test_the_zsh_script_registers_itself(script):
    line = (
        f"autoload compinit; compinit -uD; eval \"$(<'{script('zsh')}')\"; $precmd_functions; print $_comps[infer-prof]"
    )
    done = subprocess.run([require_program("zsh"), "-fc", line], capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("_infer_prof_completion", "")
