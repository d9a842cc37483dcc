import os
from functools import cache
from pathlib import Path

import pytest
from support import tiny
from support.peers import missing, require, require_program
from support.probes import probes, quick_calibration, short_probes  # noqa: F401
from testbed import gguf_writer
from testbed import ollama as ollama_server
from testbed import smollm2 as smollm2_files

# Tests run side by side, and OpenMP's threads in torch and llama.cpp would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _own_ollama_address(tmp_path_factory):
    """Keeps every test, and every process that one starts, away from the user's own Ollama."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_HOST", ollama_server.free_address())
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama-store")))
        patch.setenv("OLLAMA_NO_CLOUD", "1")
        yield os.environ["OLLAMA_HOST"], Path(os.environ["OLLAMA_MODELS"])


@pytest.fixture(scope="session")
def ollama(_own_ollama_address, tmp_path_factory):
    """A real server at OLLAMA_HOST. It stays up, so a test that needs none there must set an address of its own."""
    home = tmp_path_factory.mktemp("ollama-home")
    with ollama_server.serve(require_program("ollama"), *_own_ollama_address, home) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """(a name in `tiny.CONFIGS`, dtype) -> its folder, which tests share and must not change."""

    @cache
    def folder(name, dtype="float32"):
        return tiny.save(tiny.reference(name), tmp_path_factory.mktemp(dtype) / f"tiny-{name}", dtype)

    return folder


@pytest.fixture(scope="session")
def tiny_gguf(tiny_folder, tmp_path_factory):
    """(a name in `tiny.CONFIGS`, the matrices' type) -> its GGUF."""

    @cache
    def file(name, matrix_type="F32"):
        path = tmp_path_factory.mktemp(matrix_type) / f"tiny-{name}.gguf"
        return gguf_writer.convert(tiny_folder(name), path, matrix_type)

    return file


@pytest.fixture(scope="session")
def tiny_gemma4(tiny_folder):
    return tiny_folder("gemma4")


@pytest.fixture(scope="session")
def tiny_llama(tiny_folder):
    return tiny_folder("llama")


@pytest.fixture(scope="session")
def tiny_gemma4_gguf(tiny_gguf):
    return tiny_gguf("gemma4")


@pytest.fixture(scope="session")
def tiny_llama_gguf(tiny_gguf):
    return tiny_gguf("llama")


@pytest.fixture(scope="session")
def smollm2():
    try:
        return smollm2_files.download()
    except Exception as error:
        missing(f"{smollm2_files.SMOLLM2} could not be downloaded: {error}")


@pytest.fixture(scope="session")
def smollm2_gguf(smollm2):
    """A file_type such as "f16", "q8_0" or "q4_k_m" -> that GGUF."""

    def file(file_type):
        if file_type != "f16":
            require("llama_cpp")
        return smollm2_files.gguf_file(smollm2, file_type)

    return file
