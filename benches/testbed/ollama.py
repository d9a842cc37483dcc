"""A real Ollama server of our own."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

_START_TIMEOUT_S = 60


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@dataclass(frozen=True)
class Ollama:
    program: Path
    host: str
    store: Path
    home: Path

    @property
    def url(self):
        return f"http://{self.host}"

    @property
    def environment(self):
        # Ollama keeps a key in the home folder.
        return os.environ | {"OLLAMA_HOST": self.host, "OLLAMA_MODELS": str(self.store), "HOME": str(self.home)}

    def run(self, *arguments):
        done = subprocess.run(
            [self.program, *arguments], env=self.environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, name, source):
        """Imports a GGUF file or a safetensors folder."""
        if source.is_dir():
            # Ollama refuses links that lead out of the folder, as those of the hub's cache do.
            plain = self.home / f"import-{source.name}"
            if not plain.exists():
                shutil.copytree(source, plain)
            source = plain
        modelfile = self.home / "Modelfile"
        modelfile.write_text(f"FROM {source}\n")
        self.run("create", name, "-f", str(modelfile))
        return name


@contextmanager
def serve(program, host, store, home, **variables):
    ollama = Ollama(program, host, store, home)
    log = home / "server.log"
    with log.open("w") as output:
        server = psutil.Popen(
            [ollama.program, "serve"], env=ollama.environment | variables, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _answers(ollama.url):
            assert server.poll() is None and time.monotonic() < deadline, f"Ollama did not start:\n{log.read_text()}"
            time.sleep(0.1)
        yield ollama
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _answers(url):
    try:
        return httpx.get(f"{url}/api/version", timeout=5, trust_env=False).is_success
    except httpx.TransportError:
        return False
