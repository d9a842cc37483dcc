"""An Ollama server, through its own HTTP API."""

import contextlib
import ipaddress
import os
import re
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from infer_prof.errors import InferProfError
from infer_prof.runtimes.protocol import Answer, Facts, Request, RunFailed, Sample, Setup, Unavailable, Workload
from infer_prof.runtimes.refusals import require_room, require_stored_weights
from infer_prof.runtimes.servers import replies, server
from infer_prof.runtimes.servers.endpoint import CutShort, Endpoint, Reads
from infer_prof.runtimes.servers.stream import Stream

_REMEDY = "Install Ollama from https://ollama.com and run `ollama serve`, or set OLLAMA_HOST to where it listens."
_FIND_TIMEOUT_S = 3.0
# Ollama reloads a model whenever the context size changes, so sizes move in large steps.
_CONTEXT_STEP = 2048
_KEEP_ALIVE_S = 600
# Ollama gives a model that it keeps for ever an end in three centuries.
_FOR_EVER_S = 1e9
# Ollama gives up at about 30 repeats.
_STUCK_REPEATS = 25
_BOS_TEXT = re.compile(r"^(<bos>|<s>|<\|begin_of_text\|>)+")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]{0,5}))?")


@dataclass(frozen=True)
class OllamaOptions:
    model: str | None = None
    host: str | None = None
    gpu_layers: Annotated[int, Field(ge=-1)] | None = None
    batch_size: Annotated[int, Field(ge=1)] | None = None
    draft_tokens: Annotated[int, Field(ge=0)] = 0
    flash_attn: bool | None = None
    kv_type: str | None = None
    timeout: server.Timeout = server.DEFAULT_TIMEOUT_S


def base_url(host: str | None = None) -> str:
    """The URL that Ollama's own client would dial for `host`, or for OLLAMA_HOST."""
    text = (os.environ.get("OLLAMA_HOST", "") if host is None else host).strip().strip("\"'").strip()
    scheme, has_scheme, rest = text.rpartition("://")
    default_port = {"http": 80, "https": 443}.get(scheme) if has_scheme else 11434
    authority, _, path = rest.partition("/")
    credentials, at, address = authority.rpartition("@")
    if address.count(":") > 1 and not address.startswith("["):
        address = f"[{address}]"
    match = _HOST_AND_PORT.fullmatch(address)
    if default_port is None or match is None or int(match["port"] or 0) > 65535:
        raise InferProfError(
            f"{'OLLAMA_HOST' if host is None else 'ollama host'} is no address. Write it as HOST, HOST:PORT or "
            "http://HOST:PORT."
        )
    name = match["v6"] or match["name"] or "127.0.0.1"
    with contextlib.suppress(ValueError):
        if (ip := ipaddress.ip_address(name)).is_unspecified:
            name = "127.0.0.1" if ip.version == 4 else "::1"
    name = f"[{name}]" if ":" in name else name
    return f"{scheme or 'http'}://{credentials}{at}{name}:{match['port'] or default_port}/{path}".rstrip("/")


def _version(endpoint: Endpoint) -> str:
    try:
        return endpoint.ask("/api/version", replies.OllamaVersion)["version"]
    except RunFailed as error:
        raise Unavailable(f"{endpoint.url} does not answer like Ollama: {error} {_REMEDY}") from None


def _models(endpoint: Endpoint, path: str) -> dict[str, replies.OllamaModel]:
    return {model["name"]: model for model in endpoint.ask(path, replies.OllamaModels).get("models", [])}


def find_gemma() -> tuple[str, str | None]:
    """The server's version and its best local Gemma 4 tag: an E2B, or else the smallest. Raises `Unavailable`."""
    try:
        with contextlib.closing(Endpoint(base_url(), _FIND_TIMEOUT_S, remedy=_REMEDY)) as endpoint:
            version, models = _version(endpoint), _models(endpoint, "/api/tags")
    except (RunFailed, InferProfError) as error:
        raise Unavailable(str(error)) from None
    tags = [
        name
        for name, model in models.items()
        if model.get("details", {}).get("family") == "gemma4" and not model.get("remote_host")
    ]
    best = min(
        tags, key=lambda tag: (tag != "gemma4:e2b", "e2b" not in tag.lower(), models[tag].get("size", 0)), default=None
    )
    return version, best


def _completion(stream: Stream, end_s: float, last: replies.OllamaChunk) -> server.Completion:
    prompt_tokens, cached_tokens = last.get("prompt_eval_count", 0), last.get("prompt_eval_cached_count", 0)
    tokens, load_s = last["eval_count"], max(last.get("load_duration", 0) / 1e9, 0.0)
    figures = server.server_figures(
        prompt_tokens - cached_tokens,
        last.get("prompt_eval_duration", 0) / 1e9,
        tokens,
        last.get("eval_duration", 0) / 1e9,
    )
    if load_s >= (stream.chunks[0].at_s if stream.chunks else end_s):
        raise RunFailed(f"Ollama says that it loaded for {load_s:.3g} s, but it answered sooner. Check its clock.")
    if load_s:
        figures["server_load_s"] = load_s
    if (latency_s := last.get("total_duration", 0) / 1e9 - load_s) > 0:
        figures["server_latency_s"] = latency_s
    # Another client may make it load the model again at any time, and that is no part of a prefill.
    stream.chunks = [chunk._replace(at_s=chunk.at_s - load_s) for chunk in stream.chunks]
    stopped = last.get("done_reason") == "stop"
    arrivals = stream.arrivals(end_s - load_s, tokens, stopped=stopped, server_step_s=figures.get("server_tpot_s"))
    text = "".join(chunk.text for chunk in stream.chunks)
    return server.Completion(text, arrivals, prompt_tokens, cached_tokens, tokens, figures)


class OllamaRuntime(server.ServerRuntime[OllamaOptions]):
    name = "ollama"
    options_type = OllamaOptions

    def __init__(self, options: OllamaOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        if options.flash_attn is not None or options.kv_type is not None:
            raise Unavailable(
                "Ollama takes flash attention and the KV type only when its server starts. Start it with "
                "OLLAMA_FLASH_ATTENTION=1 and OLLAMA_KV_CACHE_TYPE=TYPE, and leave out flash_attn and kv_type."
            )
        self.endpoint = Endpoint(base_url(options.host), options.timeout, remedy=_REMEDY)
        self.address, self._version = self.endpoint.address, _version(self.endpoint)
        self._tag, self._size_bytes = self._find(options.model or (setup.model or "").removeprefix("ollama:"))
        shown = self.endpoint.ask("/api/show", replies.OllamaShown, {"model": self._tag})
        self._metadata = shown.get("model_info", {})
        self._architecture = self.endpoint.checked(self._metadata.get("general.architecture", ""), str) or None
        width = self.endpoint.checked(self._metadata.get(f"{self._architecture}.embedding_length", 0), int)
        self._hidden_size = width if 0 < width < 2**31 else None
        self._weights = shown.get("details", {}).get("quantization_level", "").lower() or None
        if options.model is None:
            require_stored_weights(self.name, setup, self._weights)
        self._threads = setup.threads if setup.threads_given else None
        self._context_tokens = _CONTEXT_STEP
        self._own_expiry_s: float | None = None
        """When Ollama would have unloaded the model without us, by the clock of `time.time`."""
        self._running: replies.OllamaModel = {"name": self._tag}

    def _find(self, wanted: str) -> tuple[str, int]:
        models = _models(self.endpoint, "/api/tags")
        for tag, model in models.items():
            if wanted.lower() in (tag.lower(), tag.lower().removesuffix(":latest")):
                return tag, model.get("size", 0)
        raise Unavailable(
            (f"Ollama has no model {wanted}." if wanted else "Ollama needs a model.")
            + f" It has {', '.join(models) or 'none'}. Add one with `ollama pull` or `ollama create`, and name it "
            "as in -r ollama:model=TAG."
        )

    def memory_bytes(self) -> int:
        return self._size_bytes if self.endpoint.is_local else 0

    def weight_bytes(self) -> int | None:
        return self._size_bytes or None

    def load(self) -> None:
        if (running := _models(self.endpoint, "/api/ps").get(self._tag)) is None:
            self._own_expiry_s = 0.0
        elif "expires_at" in running:
            self._own_expiry_s = running["expires_at"].timestamp()
        self.endpoint.ask("/api/generate", replies.Anything, self._body("", 1) | {"stream": False})

    def prepare(self, workload: Workload) -> None:
        self.check(workload)
        self._threads = workload.threads if self.setup.threads_given else None
        # The count of a text is only known afterwards, so leave room.
        self._context_tokens = -(-workload.context_tokens * 5 // 4 // _CONTEXT_STEP) * _CONTEXT_STEP
        self.calibrate()

    def run(self, request: Request) -> Sample:
        self.settle()
        # Ollama quietly grants no more than the model's own context.
        fits = partial(require_room, self._running.get("context_length"), request.workload)
        fits(request.workload.prompt_tokens if request.text is None else len(request.text.split()))
        sample = super().run(request)
        fits(sample.prompt_tokens)
        return sample

    def settle(self) -> None:
        super().settle()
        self._running = _models(self.endpoint, "/api/ps").get(self._tag, {"name": self._tag})

    def answer(self, text: str, new_tokens: int) -> Answer:
        self.settle()
        completion = self.complete(text, new_tokens)
        return Answer(completion.text, completion.sample())

    def _body(self, prompt: str, new_tokens: int) -> dict[str, Any]:
        options = {
            "num_predict": new_tokens,
            "temperature": 0,
            "repeat_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop": [],
            "num_ctx": self._context_tokens,
            "num_thread": self._threads,
            "num_gpu": self.options.gpu_layers,
            "num_batch": self.options.batch_size,
            "draft_num_predict": self.options.draft_tokens,
        }
        return {
            "model": self._tag,
            "prompt": prompt,
            "raw": True,
            "truncate": False,
            # Even in raw mode, a thinking model's output would pass a parser that holds back white space.
            "think": False,
            "keep_alive": _KEEP_ALIVE_S,
            "options": {key: value for key, value in options.items() if value is not None},
        }

    def _with_one_bos(self, text: str) -> str:
        """Ollama adds BOS if the file says so. Gemma 4 needs one even where the file doesn't."""
        if self._metadata.get("tokenizer.ggml.add_bos_token"):
            return _BOS_TEXT.sub("", text)
        return "<bos>" + _BOS_TEXT.sub("", text) if self._architecture == "gemma4" else text

    def call(self, prompt: str, new_tokens: int) -> tuple[str, dict[str, Any]]:
        return "/api/generate", self._body(self._with_one_bos(prompt), new_tokens)

    def read(self, prompt: str, new_tokens: int, reads: Reads) -> server.Completion:
        stream, end_s = Stream(new_tokens), 0.0
        last: replies.OllamaChunk = {}
        try:
            for end_s, line in self.endpoint.lines(reads, stream):
                last = self.endpoint.parse(line, replies.OllamaChunk)
                if (piece := last.get("thinking", "") + last.get("response", "")) or not last.get("done"):
                    stream.add(end_s, piece)
                if last.get("done"):
                    break
            if not last.get("done") or not last.get("eval_count"):
                raise CutShort("Ollama's answer was cut short: it ended without its counts. See the server's log.")
        except RunFailed:
            pieces = [chunk.text.strip() for chunk in stream.chunks if chunk.text][-_STUCK_REPEATS:]
            if len(pieces) == _STUCK_REPEATS and len(set(pieces)) == 1:
                raise server.StuckOnOneToken(
                    "Ollama gave up because the model repeated one token, as random weights do. Ask for fewer tokens "
                    f"(-n {_STUCK_REPEATS}), or give a --prompt."
                ) from None
            raise
        return _completion(stream, end_s, last)

    def _device(self) -> str | None:
        if "size" not in self._running:
            return None
        gpu_bytes = self._running.get("size_vram", 0)
        if gpu_bytes:
            return "gpu" if gpu_bytes >= self._running["size"] else "cpu+gpu"
        # Another machine's CPU must not be set against this one's ceilings.
        return "cpu" if self.endpoint.is_local else None

    def _skips_shared_layers(self) -> bool | None:
        """Before 0.30 Gemma 4 runs on Ollama's own engine, which computes every layer. Later ones don't tell."""
        version = re.match(r"0\.(\d+)\.", self._version)
        shares = self._metadata.get(f"{self._architecture}.attention.shared_kv_layers")
        return False if shares and version and int(version[1]) < 30 else None

    def facts(self) -> Facts:
        return Facts(
            version=self._version,
            device=self._device(),
            weights=self._weights,
            threads=self._threads,
            skips_shared_layers=self._skips_shared_layers(),
            libraries={"ollama": self._version},
            settings={
                "url": self.endpoint.url,
                "context_tokens": self._running.get("context_length"),
                "gpu_layers": self.options.gpu_layers,
                "batch_size": self.options.batch_size,
                "draft_tokens": self.options.draft_tokens,
            },
            model={"name": f"ollama:{self._tag}", "architecture": self._architecture, "hidden_size": self._hidden_size},
        )

    def close(self) -> None:
        if self._own_expiry_s is not None:
            left_s = max(self._own_expiry_s - time.time(), 0)
            # With other options than the runner's, Ollama would load the model again.
            body = self._body("", 1) | {"keep_alive": -1 if left_s > _FOR_EVER_S else round(left_s), "stream": False}
            with contextlib.suppress(RunFailed, Unavailable):
                self.endpoint.ask("/api/generate", replies.Anything, body)
        self.endpoint.close()


RUNTIME = OllamaRuntime
