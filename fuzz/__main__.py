"""python -m fuzz TARGET [--seconds N] [--folder FOLDER] [--replay FILE]"""

import argparse
import importlib
import resource
import signal
import sys
import traceback
from pathlib import Path

import atheris

from fuzz import TARGETS
from fuzz.draw import Draw

MEMORY_BYTES = 2 << 30
CPU_SECONDS_AN_INPUT = 5


class Hang(BaseException):
    pass


def _hang(*_):
    raise Hang


def _kind(error):
    """Findings count as one if they are of one type and come from one function."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "infer_prof" in frame.filename), frames[-1])
    return f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.name.strip('<>')}"


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--folder", type=Path, default=Path("target/fuzz"), help="for seeds, corpus and findings")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one finding again")
    args = parser.parse_args()
    folder = args.folder / args.target
    corpus, findings = folder / "corpus", folder / "findings"
    for each in (corpus, findings):
        each.mkdir(parents=True, exist_ok=True)

    with atheris.instrument_imports(include=["infer_prof"]):
        target = importlib.import_module(f"fuzz.{args.target}").prepare(folder)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    if args.replay:
        return target(Draw(args.replay.read_bytes()))

    def run(data):
        try:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_AN_INPUT)
            target(Draw(data))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            if not (path := findings / _kind(error)).exists():
                path.write_bytes(data)
                path.with_suffix(".txt").write_text(traceback.format_exc(), errors="replace")
                print("Finding:", path, file=sys.stderr)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    signal.signal(signal.SIGPROF, _hang)
    flags = [f"-max_total_time={args.seconds}", f"-artifact_prefix={findings}/", "-max_len=96", "-len_control=0"]
    atheris.Setup([sys.argv[0], str(corpus), "-print_final_stats=1", *flags], run)
    return atheris.Fuzz()


main()
