"""Runs kvpress beside our KV policies, on the same model and samples. kvpress needs an older transformers than the
`torch` extra, so install it and infer-prof in an environment of their own.

python benches/kvpress_peer.py HuggingFaceTB/SmolLM2-135M-Instruct --task perplexity:length=512,scored=64,samples=12
"""

import argparse
import io
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import kvpress
import numpy as np
import torch
import transformers
from infer_prof.commands.kv import resampling, tasks
from infer_prof.commands.kv.backends import open_backend
from infer_prof.commands.kv.backends.protocol import Backend, Logits
from infer_prof.commands.kv.sampler import score_text
from infer_prof.commands.kv.tasks import scoring
from infer_prof.engine import kv_policy
from infer_prof.pages.text import ABSENT, number, percent, with_interval
from infer_prof.runtimes.protocol import Setup

# Each press, and our policy that is meant to do the same.
_PRESSES = {
    "StreamingLLMPress": "window:keep={keep},trim=false",
    "SnapKVPress": "snapkv:keep={keep}",
    "ExpectedAttentionPress": None,
    "KeyDiffPress": None,
}


class Pressed:
    """A transformers cache, with as much of our caches' interface as scoring takes."""

    def __init__(self, model: Any, cache: Any, position: int) -> None:
        self.model, self.cache, self.position = model, cache, position
        self.kv_bytes = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)  # In 16 bits.

    def feed_all(self, ids: Sequence[int]) -> Logits:
        positions = torch.arange(self.position, self.position + len(ids))[None]
        self.position += len(ids)
        return self.model(torch.tensor([ids]), past_key_values=self.cache, position_ids=positions).logits[0].numpy()


def pressed(model: Any, ids: list[int], keep: float) -> tuple[dict[str, Pressed], dict[str, np.ndarray]]:
    """The caches, and the positions that they keep. A press acts after its layer has run, so one prefill serves all."""
    presses = {name: getattr(kvpress, name)(compression_ratio=1 - keep) for name in _PRESSES}
    whole, caches = transformers.DynamicCache(), {name: transformers.DynamicCache() for name in presses}
    kept = defaultdict(list)

    def compress(attention: Any, _: object, inputs: dict[str, Any], __: object) -> None:
        attention.rotary_emb, layer = model.model.rotary_emb, whole.layers[attention.layer_idx]
        for name, press in presses.items():
            keys, values = press.compress(attention, inputs["hidden_states"], layer.keys, layer.values, None, inputs)
            caches[name].update(keys, values, attention.layer_idx)
            kept[name].append(torch.cdist(keys[0], layer.keys[0]).argmin(-1).numpy())

    hooks = [layer.self_attn.register_forward_hook(compress, with_kwargs=True) for layer in model.model.layers]
    model.model(torch.tensor([ids]), past_key_values=whole)
    for hook in hooks:
        hook.remove()
    made = {name: Pressed(model, cache, len(ids)) for name, cache in ({"transformers": whole} | caches).items()}
    return made, {name: np.array(layers) for name, layers in kept.items()}


def measured(caches: dict[str, Any], sample: tasks.Sample, metric: str, backend: Backend) -> Iterator[dict[str, Any]]:
    """The first cache is the uncompressed one, against which the others' KL and loss are taken."""
    logits, plain = io.BytesIO(), None
    for name, cache in caches.items():
        row = {"name": name, "bytes": cache.kv_bytes}
        if sample.continuation:
            text = score_text(cache, sample.continuation, logits, is_reference=plain is None)
            plain = plain or text
            yield (
                row
                | {"nll": text["nll"] / text["tokens"], "plain": plain["nll"] / text["tokens"]}
                | {"kl": text["kl"] / text["tokens"]}
            )
            continue
        (turn,), reply = sample.turns, list[int]()
        while len(reply) < turn.new_tokens:
            if (token := int(cache.feed_all(reply[-1:] or turn.question)[-1].argmax())) in backend.source.stop_ids:
                break
            reply.append(token)
        output = backend.source.tokenizer.decode(reply, skip_special=True)
        yield row | {"score": scoring.score(metric, output, turn.expected)}


def cells(rows: list[dict[str, Any]]) -> list[str]:
    def column(key: str) -> list[float]:
        return [row[key] for row in rows]

    if "score" in rows[0]:
        return [with_interval(resampling.mean(column("score")), lambda score: f"{100 * score:.0f}")]
    loss = resampling.bootstrap(lambda new, old: np.expm1(new - old), column("nll"), column("plain"))
    return [
        f"{np.exp(statistics.fmean(column('nll'))):.3f}",
        with_interval(loss, lambda share: percent(share, signed=True)),
        with_interval(resampling.mean(column("kl")), "{:.3f}".format),
    ]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Llama, Mistral or Qwen, as safetensors")
    parser.add_argument("--task", required=True, help="perplexity, or a task of one question")
    parser.add_argument("--keep", type=float, default=0.25)
    parser.add_argument("--policies", nargs="*", default=["spg:keep=0.44"], help="ours, besides the presses' twins")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    twins = {press: policy.format(keep=args.keep) for press, policy in _PRESSES.items() if policy}
    policies = {name: kv_policy.parse(name) for name in ("none", *twins.values(), *args.policies)}
    (task,), results, shared = tasks.sweep(args.task), defaultdict(list), defaultdict(list)
    with open_backend("native", Setup(args.model, args.threads)) as backend:
        prompter = tasks.Prompter.of(backend.source)
        for sample in (task.sample(prompter, args.seed, index) for index in range(task.count)):
            context = backend.prefill(sample.context, list(policies.values()))
            ours = {name: context.compress(policy).cache for name, policy in policies.items()}
            theirs, kept = pressed(model, sample.context, args.keep)
            for press, policy in twins.items():
                for layer, heads in enumerate(kept[press]):
                    pairs = zip(heads, ours[policy].entries(layer).positions, strict=True)
                    shared[press] += [len({*one} & {*other}) / max(len(one), len(other)) for one, other in pairs]
            for caches in (ours, theirs):
                for row in measured(caches, sample, task.metric, backend):
                    results[row["name"]].append(row)

    print(f"{task.count} samples of {task.label}, with transformers {transformers.__version__}\n")
    titles = ["Perplexity", "Change", "KL, nats"] if task.metric == "perplexity" else ["Score"]
    print("| Policy | MiB |", " | ".join(titles), "| Positions shared with ours |\n|---|" + "--:|" * (len(titles) + 2))
    for name, rows in results.items():
        same = percent(statistics.fmean(shared[name]), 2) if name in twins else ABSENT
        print("|", " | ".join([f"`{name}`", number(rows[0]["bytes"] / 2**20), *cells(rows), same]), "|")


if __name__ == "__main__":
    main()
