"""Installs without extras, whose dependencies no peer holds at the versions that the other tests run on.

`.ci/run` makes them, and names their virtual environments in INFER_PROF_PLAIN_INSTALLS.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import pages
from support.peers import missing
from support.tiny_tokenizers import TEXTS

INSTALLS = os.environ.get("INFER_PROF_PLAIN_INSTALLS", "").split(os.pathsep)
TIMED = "-n 3 --repeat 2 -t 1"
SMALLER = {
    "gemma": f"{TIMED} --prompt 'The capital'",
    "profile": f"{TIMED} --prompt 'The capital'",
    "bench": TIMED,
    "predict": "",
    "tune": "--seconds 1 -p 8 -n 2",
    "kv": "--samples 1 -t 1 --kv snapkv spg --task perplexity:length=256 needle:length=256,depth=50",
    "mask": "--repeat 1 -t 1",
    "draft": TIMED,
}
# In one process, so that they share their imports and the machine's ceilings.
RUN_ALL = """
import json, sys
from infer_prof.cli import main
from infer_prof.measure import ceilings
from infer_prof.prediction import calibration

ceilings._READ_SAMPLES = ceilings._PEAK_SAMPLES = calibration._MOST_BYTES = 1
for words in json.loads(sys.argv[1]):
    assert not main(words), words
    print("It has ended.")
"""
TOKENISE = """
import json, sys
from infer_prof.engine.masking import tokens
from infer_prof.models import resolve

texts, results = json.load(sys.stdin), {}
for model in sys.argv[1:]:
    tokenizer = resolve(model).tokenizer
    ids = [tokenizer.encode(text) for text in texts]
    decoded = [tokenizer.decode(each, skip_special=skips) for each in ids for skips in (False, True)]
    asked = tokens.origin_of(model), tokenizer.size, ()
    results[model] = [ids, decoded, [piece.hex() for piece in tokens.pieces(*asked)], tokens.read(*asked).strips_space]
json.dump(results, sys.stdout)
"""


@pytest.fixture(params=INSTALLS, ids=lambda folder: Path(folder).name)
def programs(request):
    if not request.param:
        missing("INFER_PROF_PLAIN_INSTALLS is not set")
    return Path(request.param) / "bin"


@pytest.mark.slow
def test_the_readme_s_examples_run(programs, tmp_path, tiny_gemma4, tiny_llama, tiny_llama_gguf):
    shutil.copytree(tiny_gemma4, tmp_path / "gemma")
    shutil.copytree(tiny_llama, tmp_path / "model")
    shutil.copy(tiny_llama_gguf, tmp_path / "model.gguf")
    lines = [line for block in pages.blocks(pages.MANUAL[0]) for line in pages.command_lines(block)]
    assert {line.split()[1] for line in lines} == SMALLER.keys()
    tiny = (shlex.split(pages.with_tiny_models(line).replace("ollama:gemma4:e2b", "./gemma"))[1:] for line in lines)
    commands = json.dumps([[*words, *shlex.split(SMALLER[words[0]])] for words in tiny])
    done = subprocess.run([programs / "python", "-c", RUN_ALL, commands], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning:" not in done.stderr, done.stderr
    assert done.stdout.count("It has ended.") == len(lines) and "failed" not in done.stdout.split(), done.stdout


@pytest.mark.slow
def test_every_kind_of_tokenizer_gives_what_it_gives_in_the_other_tests(
    programs, tiny_gemma4, tiny_llama, tiny_gemma4_gguf, tiny_llama_gguf, smollm2, smollm2_gguf
):
    models = [tiny_gemma4, tiny_llama, tiny_gemma4_gguf, tiny_llama_gguf, smollm2, smollm2_gguf("f16")]
    theirs, ours = (
        json.loads(subprocess.check_output([python, "-c", TOKENISE, *models], input=json.dumps(TEXTS), text=True))
        for python in (programs / "python", sys.executable)
    )
    assert len(ours) == len(models)
    for model, results in ours.items():
        assert theirs[model] == results, model
