"""The one model with real weights that the tests use, and its GGUF files."""

import hashlib
import os
from pathlib import Path

import huggingface_hub

from support import gguf_writer, llama_cpp_oracle
from support.peers import missing, require

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def download():
    cached = [huggingface_hub.try_to_load_from_cache(SMOLLM2, name) for name in _FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parent
    try:
        return Path(huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=_FILES))
    except Exception as error:
        missing(f"{SMOLLM2} could not be downloaded: {error}")


def gguf_file(folder, recipe):
    """F16 from our writer, or any other recipe from llama.cpp's quantiser. Kept between runs."""
    version = hashlib.sha256(Path(gguf_writer.__file__).read_bytes() + folder.name.encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "infer-prof-tests" / version
    if recipe != "f16":
        cache /= require("llama_cpp").__version__
    path = cache / f"smollm2-{recipe}.gguf"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        if recipe == "f16":
            gguf_writer.convert(folder, partial, "F16", pre="smollm")
        else:
            llama_cpp_oracle.quantise(gguf_file(folder, "f16"), partial, recipe)
        partial.replace(path)
    return path
