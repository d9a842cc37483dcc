"""Peers that only the speed table runs. Each is timed by its own clock."""

import json
import subprocess
import sys

import numpy as np
from infer_prof.models import resolve
from infer_prof.runtimes import prompts
from infer_prof.runtimes.protocol import Facts, RunFailed, Runtime, RuntimeSpec, Sample, Unavailable


def _sample(prefill_s, decode_s, prompt_tokens, new_tokens):
    """All tokens but the first arrive together."""
    return Sample([prefill_s, prefill_s + decode_s], prompt_tokens, new_tokens, decoded_tokens=new_tokens - 1)


class _Peer(Runtime):
    options_type = tuple

    def memory_bytes(self):
        return sum(file.stat().st_size for file in resolve(self.setup.model).weight_files())

    def facts(self):
        return Facts(None, device="cpu", weights=None, threads=self.setup.threads)


class _IkLlama(_Peer):
    """Its options are its `llama-bench` and that program's flags. Every request loads the model and warms it up."""

    name = "ik_llama.cpp"

    def load(self):
        pass

    def run(self, request):
        work = request.workload
        counts = ["-p", work.prompt_tokens, "-n", 0, "-gp", f"{work.prompt_tokens},{work.new_tokens - 1}"]
        command = [*self.options, "-m", self.setup.model, "-t", work.threads, *counts, "-r", 1, "-o", "json"]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            raise RunFailed(f"llama-bench ended with status {done.returncode}: {done.stderr[-300:]}")
        prefill_s, decode_s = (test["avg_ns"] / 1e9 for test in json.loads(done.stdout))
        return _sample(prefill_s, decode_s, work.prompt_tokens, work.new_tokens)


class _OpenVino(_Peer):
    """Its one option is its attention back end."""

    name = "openvino"

    def load(self):
        # Importing OpenVINO would otherwise report to its maker.
        sys.modules["openvino_telemetry"] = None
        try:
            import openvino_genai

            settings = {"INFERENCE_NUM_THREADS": self.setup.threads, "ATTENTION_BACKEND": self.options[0]}
            self._pipeline = openvino_genai.LLMPipeline(self.setup.model, "CPU", **settings)
        except (ImportError, RuntimeError) as error:
            raise Unavailable(str(error).strip().splitlines()[-1]) from error

    def run(self, request):
        import openvino
        import openvino_genai

        source, work = resolve(self.setup.model), request.workload
        ids = np.array(prompts.token_ids(request, source.vocab_size, source.bos_id, source.tokenizer.encode).timed)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        result = self._pipeline.generate(inputs, max_new_tokens=work.new_tokens, ignore_eos=True)
        count, metrics = len(result.tokens[0]), result.perf_metrics
        return _sample(metrics.get_ttft().mean / 1e3, (count - 1) * metrics.get_tpot().mean / 1e3, ids.shape[1], count)


def ik_llama(program):
    return RuntimeSpec(_IkLlama, (program, "--run-time-repack", 1, "--flash-attn", 1), "ik_llama.cpp")


def openvino(attention):
    return RuntimeSpec(_OpenVino, (attention,), f"OpenVINO, {attention}")
