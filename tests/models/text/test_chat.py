"""BOS and chat templates."""

import json
import sys
from datetime import datetime

import infer_prof
import pytest
from infer_prof import ModelError
from infer_prof.models.text import chat
from infer_prof.models.text.chat import render_chat
from support.folders import change_json, copy_with
from support.peers import require

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is 1 < 2? "},
    {"role": "assistant", "content": "Oui, évidemment."},
    {"role": "user", "content": "Why?"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {%- generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}{{ strftime_now('reply') }}:{% endif %}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bos"), [("gemma4", "<bos>"), ("llama", "<|begin_of_text|>")])
def test_bos_comes_exactly_once(name, bos, tiny_folder, tiny_gguf):
    for model in (infer_prof.load(tiny_folder(name)), infer_prof.load(tiny_gguf(name))):
        assert model.decode(model.encode("The capital")) == f"{bos}The capital"
        assert model.encode(f"{bos}The capital") == model.encode("The capital")
        assert model.decode(model.chat("Hello")).count(bos) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}},
        {"padding": {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "a"}},
    ],
)
def test_a_tokenizer_neither_cuts_nor_pads_whatever_it_was_saved_with(setting, tiny_llama, tmp_path):
    folder, text = copy_with(tiny_llama, tmp_path / "model"), "one two three four five six"
    change_json(folder / "tokenizer.json", **setting)
    assert infer_prof.load(folder).encode(text) == infer_prof.load(tiny_llama).encode(text)


@pytest.mark.parametrize("place", ["file", "key", "named"])
def test_templates_render_as_in_transformers(place, tiny_llama, tmp_path):
    folder = copy_with(tiny_llama, tmp_path / "model")
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]
        change_json(folder / "tokenizer_config.json", chat_template=TEMPLATE if place == "key" else named)
    tokenizer = require("transformers").AutoTokenizer.from_pretrained(folder)
    wanted = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False)
    assert infer_prof.load(folder).chat(CONVERSATION) == wanted
    assert json.dumps(CONVERSATION[2], ensure_ascii=False) in tokenizer.decode(wanted)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gemma4",
            "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\nIs 1 < 2?<turn|>\n"
            "<|turn>model\nOui, évidemment.<turn|>\n<|turn>user\nWhy?<turn|>\n<|turn>model\n",
        ),
        (
            "gemma3",
            "<bos><start_of_turn>user\nBe brief.\n\nIs 1 < 2?<end_of_turn>\n<start_of_turn>model\nOui, évidemment."
            "<end_of_turn>\n<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n",
        ),
    ],
)
def test_gemma_files_without_a_template_get_the_family_s(name, text, tiny_gguf):
    model = infer_prof.load(tiny_gguf(name))
    assert model.decode(model.chat(CONVERSATION)) == text


def test_a_model_without_a_template_says_so(tiny_llama, tmp_path):
    folder = copy_with(tiny_llama, tmp_path / "model")
    change_json(folder / "tokenizer_config.json", chat_template=...)
    with pytest.raises(ModelError, match=r"no chat template.*encode"):
        infer_prof.load(folder).chat("Hello")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2**21 }}", "far more than the messages hold"),
    ],
)
def test_a_failing_template_is_one_message(template, message):
    with pytest.raises(ModelError, match=f"chat template failed.*{message}"):
        render_chat(template, CONVERSATION, {})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces both limits")
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "may take 1 s"),
        ("{{ ('a' | center(2**30)) | length }}", "more than 512 MiB"),
    ],
)
def test_a_template_is_bounded_in_time_and_memory(template, message, monkeypatch):
    monkeypatch.setattr(chat, "CPU_SECONDS", 1)
    with pytest.raises(ModelError, match=message):
        render_chat(template, CONVERSATION, {})


def test_the_date_can_be_fixed():
    assert render_chat("{{ strftime_now('%d.%m.%Y') }}", CONVERSATION, {}, datetime(2024, 7, 26)) == "26.07.2024"
