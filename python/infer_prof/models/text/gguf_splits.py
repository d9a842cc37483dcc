"""How byte-level tokenizers cut text into the words that they merge within, by a GGUF's `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left."""
    whole_words: bool = False
    """A word that is in the vocabulary is not merged."""
    bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CLITIC, _LEAD = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])", r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_CLITIC}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
# llama.cpp knows the case of ASCII letters only.
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
_CASED_WORDS = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_PHRASES = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HANZI = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_DEEPSEEK_1 = (
    r"[\r\n]",
    # The letters that have a case, without Armenian's and Georgian's small ones and those of mathematics.
    "\\s?(?:(?![\u0560-\u0588\u10c7-\u10ff\u2d00-\u2d2d\U0001d400-\U0001d7ff])[\\p{Lu}\\p{Ll}\\p{Lt}])+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _HANZI,
    _NUMBER,
)


def _modern(words: str, digits: str, after_signs: str = r"[\r\n]*") -> tuple[str, ...]:
    return (f"{words}|{digits}|{_SIGNS}{after_signs}|{_SPACES}",)


_NAMES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum modern-bert exaone4 mpt olmo jais "
    "trillion granite-docling": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Split(
        _modern(_WORDS, _DIGITS), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split(_modern(_WORDS, _DIGITS)),
    "glm4 glm5": Split(_modern(_WORDS, _DIGITS), True),
    "minicpm5": Split((_DIGITS, *_modern(_WORDS, _NUMBER)), True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 bailingmoe "
    "bailingmoe2 llada-moe": Split(_modern(_WORDS, _DIGIT)),
    "qwen35": Split((rf"{_CLITIC}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)),
    "seed-coder": Split(_modern(_WORDS, _DIGIT, "")),
    "tekken pixtral": Split(_modern(_CASED_WORDS, _DIGIT, r"[\r\n/]*"), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Split(_modern(f"{_CASED_WORDS}(?:{_CLITIC})?", _DIGITS, r"[\r\n/]*")),
    "poro-chat bloom gpt3-finnish": Split((_PHRASES,)),
    "viking": Split((_PHRASES, _DIGIT)),
    "deepseek-llm": Split(_DEEPSEEK_1),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HANZI, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Split(_DEEPSEEK_3),
}
SPLITS = {name: split for names, split in _NAMES.items() for name in names.split()}
