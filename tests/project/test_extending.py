"""The files that CONTRIBUTING.md shows, added to a copy of the package with no other change."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import infer_prof
import numpy as np
import pytest
from support import pages, tiny
from support.compare import F32_TOLERANCE, error, random_ids


@pytest.fixture(scope="module")
def extended_python(tmp_path_factory):
    root = tmp_path_factory.mktemp("extended")
    shutil.copytree(Path(infer_prof.__file__).parent, root / "python/infer_prof")
    for block in pages.blocks(pages.CONTRIBUTING):
        first, *lines = block.code.splitlines()
        path = root / first.removeprefix("# ")
        if block.language == "python":
            path.parent.mkdir(exist_ok=True)
            with path.open("x") as file:
                file.write(block.code)
        elif block.language == "diff":
            before, added = (line[1:] for line in lines)
            path.write_text(path.read_text().replace(before, f"{before}\n{added}"))

    def run(*args):
        environment = os.environ | {"PYTHONPATH": str(root / "python")}
        return subprocess.run([sys.executable, *args], env=environment, stdout=subprocess.PIPE, check=True).stdout

    return run


@pytest.mark.slow
def test_a_command_is_one_package_and_one_line(extended_python, tiny_llama, tmp_path):
    outputs = [word for ending in ("zip", "html", "md", "csv") for word in ("-o", tmp_path / f"run.{ending}")]
    assert b"Loads" in extended_python("-m", "infer_prof", "startup", tiny_llama, "--repeat", "3", *outputs)
    assert b"Verified" in extended_python("-m", "infer_prof", "verify", tmp_path / "run.zip")
    code = "import sys, infer_prof; print(len(infer_prof.startup(sys.argv[1], repeat=4).tables['loads']))"
    assert int(extended_python("-c", code, tiny_llama)) == 4


@pytest.mark.slow
def test_a_runtime_is_one_file_and_one_line(extended_python, tiny_llama):
    flags = ["-r", "native", "-r", "loop:chunk=5", "-p", "12", "-n", "3", "-t", "1", "--repeat", "2", "--json"]
    data = json.loads(extended_python("-m", "infer_prof", "bench", tiny_llama, *flags))
    run = data["runs"][1]
    assert (run["label"], run["status"], run["prompt_tokens"]) == ("loop:chunk=5", "ok", 12), run["reason"]
    assert [len(repeat["arrivals_s"]) for repeat in run["repeats"]] == [3, 3]
    assert data["comparisons"][0]["ratios"]["decode_tok_s"]["value"] > 0


@pytest.mark.slow
def test_a_family_is_one_file(extended_python, tmp_path):
    reference = tiny.build("llama", model_type="ernie4_5", pad_token_id=None)
    folder, ids = tiny.save(reference, tmp_path), random_ids(40)
    with pytest.raises(infer_prof.UnsupportedModelError):
        infer_prof.load(folder)
    code = f"import sys, infer_prof; print(infer_prof.load(sys.argv[1]).session().feed({ids}).tolist())"
    logits = np.array(json.loads(extended_python("-c", code, folder)))
    assert error(logits, tiny.logits(reference, ids)[-1]) < F32_TOLERANCE
