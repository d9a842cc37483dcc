"""Past each limit of docs/limits.md, a command refuses with one line, within 2 GB of memory and seconds of CPU time."""

import json
import os
import re
import shlex
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import tiny, tiny_tokenizers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")

CONFIGS = {
    "model": {"max_position_embeddings": 2**31},
    "short": {},
    "deep": {"num_hidden_layers": 1025},
    "wide": {"hidden_size": 2**17, "intermediate_size": 2**21, "num_hidden_layers": 1024, "head_dim": 4096},
    "wordy": {"vocab_size": 2**21 + 1},
}
RUN = "--random-weights -t 1 --repeat 1 --warmup 0"
MANY = ",".join(map(str, range(1, 102)))
CASES = {
    "bench deep --random-weights": "num_hidden_layers is 1025",
    "bench wordy --random-weights": "vocab_size is 2097153",
    "bench wide --random-weights": r"needs \d+\.\d GB of memory, but 1\.\d GB is free",
    "bench huge": "config.json is larger than 64 MiB",
    "bench keys.gguf": "keys.gguf is not a sound weights file.*over",
    "bench items.gguf": "items.gguf is not a sound weights file.*over",
    "bench text.gguf": "text.gguf is not a sound weights file.*over",
    "bench nested.gguf": "nest over 4 deep",
    f"bench model {RUN} --prompt-file /dev/zero": "larger than 256 MiB",
    f"bench model {RUN} --prompt-file 8MiB.txt": "can be tokenised in the free memory",
    f"bench model {RUN} -p 4194305": "from 1 to 4194304",
    f"bench short {RUN} -p 2048 -n 2": "needs 2049 tokens",
    f"bench model {RUN} -b 4097": "from 1 to 4096",
    f"bench model {RUN} -b 4096 -d 100000": "limit is 8388608",
    f"bench model {RUN} -b 4096 -p 400": "refused .* memory",
    f"bench model {RUN} -t 1025": "from 1 to 1024",
    "bench model --random-weights -t 1024": "refused to start 1024 threads",
    f"bench model {RUN} --repeat 100001": "from 1 to 100000",
    f"bench model {RUN} -p {MANY} -n {MANY}": "10000 workloads",
    "report /dev/zero": "larger than 512 MiB",
    "report nested.json": "deeper than 32",
    "report values.json": "needs .* GB of memory",
    "verify bomb.zip": "larger than 512 MiB",
    f"kv model --random-weights --kv snapkv:window=1{',1' * 256}": "at most 256",
    "kv model --random-weights --kv snapkv:window=4097": "4096",
    "kv model --random-weights --task perplexity:length=4194305": "to 4194304",
    "kv model --random-weights --seeds 1001": "from 1 to 1000",
    "mask --vocab-size 1048577": "to 1048576",
    "mask model --random-weights --regex '((a{1000}){1000}){1000}'": "too large",
    "mask model --random-weights --schema nested.json": "depth|nest",
    "draft model --random-weights --draft ngram:max_draft=16": "from 1 to 15",
    "draft model --random-weights --draft ngram:max_ngram=65": "from 1 to 64",
}


def write_inputs(folder):
    """The large files are holes, which take neither time nor room."""

    def write(name, content, size_bytes=None):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
        os.truncate(folder / name, size_bytes or len(content))

    for name, changes in CONFIGS.items():
        write(f"{name}/config.json", json.dumps(tiny.CONFIGS["llama"] | changes).encode())
    tiny_tokenizers.save(folder / "model", False, 512)
    write("huge/config.json", b"{", 3 << 30)
    one_key = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"
    write("keys.gguf", b"GGUF" + struct.pack("<IQQ", 3, 0, 2**21), 1 << 30)
    write("items.gguf", one_key + struct.pack("<IIQ", 9, 0, 2**29), 1 << 30)
    write("text.gguf", one_key + struct.pack("<IQ", 8, 2**30), 1 << 30 | 99)
    write("nested.gguf", one_key + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 100_000)
    write("8MiB.txt", b"1" * (8 << 20))
    write("nested.json", b'{"items":' * 100_000 + b"{}" + b"}" * 100_000)
    write("values.json", b"[" + b"[]," * 5_000_000 + b"[]]")
    with zipfile.ZipFile(folder / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", b"{}")
        archive.filelist[0].file_size = 3 << 30


def outcomes_in(folder, commands):
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/capped.py"],
        input=json.dumps(list(map(shlex.split, commands))),
        cwd=folder,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "XDG_CACHE_HOME": str(folder)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return dict(zip(commands, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("limits"))
    return outcomes_in(folder, CASES)


@pytest.mark.slow
@pytest.mark.parametrize("command", CASES, ids=lambda command: command.replace(RUN, "")[:70])
def test_past_a_limit(command, outcomes):
    status, last_line, _ = outcomes[command]
    assert status == 2 and re.search(f"^infer-prof: error: .*({CASES[command]})", last_line), last_line
