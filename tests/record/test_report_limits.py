"""Reports and bundles that are made to exhaust the memory are refused, under a cap of 2 GB."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from infer_prof import InferProfError, Report
from support.bundles import SAVED

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
import infer_prof
for path in sys.argv[1:]:
    try:
        print(infer_prof.Report.load(path))
    except infer_prof.InferProfError as error:
        print(error)
"""


def machine_report(**changes):
    return json.dumps(json.loads((SAVED / "machine.json").read_text()) | changes)


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_input_is_refused(tmp_path):
    (tmp_path / "sparse.json").touch()
    os.truncate(tmp_path / "sparse.json", 10**10)
    (tmp_path / "lists.json").write_text("[" + "[]," * 4_000_000 + "[]]")
    (tmp_path / "values.json").write_text("[" + "0," * 20_000_000 + "0]")
    (tmp_path / "faults.json").write_text(machine_report(runs=[{}] * 500_000))
    zipped(tmp_path / "lists.zip", {"manifest.json": (tmp_path / "lists.json").read_bytes()})
    zipped(tmp_path / "names.zip", {f"{index:01000}": "" for index in range(1100)})
    zipped(tmp_path / "bzip.zip", {"manifest.json": "{}"}, zipfile.ZIP_BZIP2)
    said = {
        "sparse.json": "larger than 512 MiB",
        "lists.json": "GB of memory",
        "values.json": "more than 20,000,000 values",
        "faults.json": "damaged report, at runs.0",
        "lists.zip": "GB of memory",
        "names.zip": "too many files",
        "bzip.zip": "another method than deflate",
    }
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in said)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.splitlines()
    for words, line in zip(said.values(), lines, strict=True):
        assert words in line


@pytest.mark.parametrize(
    ("text", "said"), [("[" * 40 + "]" * 40, "nests deeper"), ("[" * 100_000, "nests deeper"), ("9" * 400, "digits")]
)
def test_a_value_that_no_report_has_is_refused(tmp_path, text, said):
    (tmp_path / "run.json").write_text(machine_report(later="here").replace('"here"', text))
    with pytest.raises(InferProfError, match=said):
        Report.load(tmp_path / "run.json")
