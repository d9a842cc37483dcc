"""Small trained tokenizers of the two kinds that models use."""

import json
import random
from functools import cache
from pydoc_data.topics import topics

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    *topics["specialnames"].splitlines(),
    *["The capital of France is Paris.\n\n", "In 1999, 12345 of 2000 cafés don't say 日本語!\n", "WE'LL see"] * 150,
]
AWKWARD = [
    *(
        "",
        " ",
        "   ",
        "\n",
        "\n\n\n",
        "\t\t",
        " \n \n",
        "a\r\nb\r\n\r\n",
        "trailing  ",
        "  leading",
        "a" + " " * 37 + "b",
    ),
    "The capital of France is",
    "I don't think we'll, or THEY'RE, 'tis can'T",
    "In 1999, 12345 of 2000 cost $3.50 (or ½ of ٣٤), x=1e-10",
    "cafés and cafe\u0301s, Ünï, ß, Ωμέγα, привет",
    "日本語のテキスト、한국어 😀👩\u200d👩\u200d👧 \U0001d4d0",
    "def f(x):\n    return x**2  # ok!!!\n\n\n\tprint(f'{x!r}')/\n",
    "no\u00a0break\u2003em\u200bzero\ufeffmark \x00\x07\x7f",
    "CamelCaseWords and HTTPServer's ▁literal▁mark",
    "<|eot_id|>a <|eot_id|> b<|eot_id|><|eot_id|> <|eot_id",
    "<turn|>\n<|turn>user\n <turn|> x <0x41> <|im_end|>y",
]
_rng = random.Random(0)
TEXTS = AWKWARD + ["".join(_rng.choice(AWKWARD)[_rng.randrange(20) :][:9] for _ in range(6)) for _ in range(300)]
GEMMA_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>"]
LLAMA_SPECIAL = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot_id|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _train(tokenizer, **options):
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False, **options))
    return tokenizer


@cache
def gemma_style(size):
    """Merges over characters, with byte fallback. Like Gemma 4's, it adds no BOS by itself."""
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\n+"), "isolated"), pre_tokenizers.Split(Regex(r"▁+[^▁]*"), "isolated")]
    )
    learner.normalizer = normalizers.Replace(" ", "▁")
    _train(learner, vocab_size=size, special_tokens=GEMMA_SPECIAL + byte_tokens)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = learner.normalizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(GEMMA_SPECIAL)
    return tokenizer


@cache
def llama_style(size, split=LLAMA3_SPLIT):
    """Merges over bytes. Like Llama 3's, its post-processor adds BOS."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(split), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    _train(
        tokenizer, vocab_size=size, special_tokens=LLAMA_SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{LLAMA_SPECIAL[0]} $A", special_tokens=[(LLAMA_SPECIAL[0], 0)]
    )
    return tokenizer


def save(folder, gemma, size):
    (gemma_style if gemma else llama_style)(size).save(str(folder / "tokenizer.json"))
    if gemma:
        config = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    else:
        config = {"bos_token": LLAMA_SPECIAL[0], "eos_token": LLAMA_SPECIAL[1], "chat_template": LLAMA_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
