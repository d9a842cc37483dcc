"""The generated tasks, read back from their ids as a reader of the prompt would."""

import hashlib
import re
import uuid
from collections import Counter

import infer_prof
import pytest
from infer_prof import InferProfError
from infer_prof.commands.kv import tasks
from infer_prof.commands.kv.tasks import words
from infer_prof.commands.kv.tasks.scoring import score
from infer_prof.models import resolve
from support import tiny_tokenizers
from support.peers import require
from support.tasks import decode, prompter, samples, task

GENERATED = [
    *("needle:depth=40", "single", "single:value=uuid", "multi_key", "multi_key:filler=needles", "multi_value"),
    *("multi_query", "variables", "common_words", "frequent_words", "multi_turn", "multi_request"),
]


def sized(text, length):
    return f"{text}{',' if ':' in text else ':'}length={length}"


def codes(sample):
    return re.findall(r"The code for ([a-z-]+) is ([\da-f-]+)\.", decode(sample.context))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["llama", "gemma", "spaced"])
@pytest.mark.parametrize("text", GENERATED)
def test_a_context_has_exactly_its_length_and_holds_answers_that_the_question_does_not(text, style):
    for length in (1700, 1733):
        for sample in samples(sized(text, length), style, samples=1):
            bos_id = prompter(style).tokenizer.bos_id
            assert len(sample.context) == length
            assert bos_id is None or [i for i, token in enumerate(sample.context) if token == bos_id] == [0]
            assert "  " not in decode(sample.context, style)
            for turn in sample.turns:
                assert bos_id not in turn.question
                assert score("found", decode(sample.context, style), turn.expected) == 1
                assert score("found", decode(turn.question, style), turn.expected) == 0


@pytest.mark.parametrize("text", GENERATED)
def test_samples_differ_by_index_and_seed_and_by_nothing_else(text):
    text = sized(text, 1700)
    made = samples(text, samples=3) + samples(text, seed=43, samples=3)
    assert len({tuple(sample.turns[0].expected) for sample in made}) == 6
    assert task(text, samples=50).sample(prompter(), 43, 2) == made[5]


def test_samples_are_the_same_on_every_machine(smollm2):
    """Saved runs are resumed and compared across versions, so a change of wording must be deliberate."""
    own = tasks.Prompter.of(resolve(smollm2))
    made = [task(text).sample(own, 42, 1) for text in GENERATED]
    assert hashlib.sha256(repr(made).encode()).hexdigest()[:16] == "9b5701819afc74df"


@pytest.mark.parametrize("text", GENERATED)
def test_any_length_gives_a_sound_sample_or_asks_for_a_longer_one(text):
    for length in range(1, 420, 23):
        try:
            (sample,) = samples(sized(text, length), samples=1)
        except InferProfError as error:
            assert int(re.search(r"length of about (\d+) tokens", str(error))[1]) > length
        else:
            assert len(sample.context) == length
            assert score("found", decode(sample.context), sample.turns[0].expected) == 1


def test_the_needle_lies_at_the_sentence_boundary_nearest_its_depth():
    made = samples("needle:length=1500,800,depth=0,25,50,100,samples=2")
    assert Counter(tuple(sample.about.values()) for sample in made) == {
        (length, depth): 2 for length in (800, 1500) for depth in (0, 25, 50, 100)
    }
    for sample in made:
        body = decode(sample.context).partition(":")[2].partition(":")[2]
        before, after = body.split(f" The secret password is {sample.turns[0].expected[0]}.")
        sizes = [len(prompter().more(sentence)) for sentence in re.findall(r"[^.]+\.?", before + after)]
        misses = [abs(sum(sizes[:count]) - sum(sizes) * sample.about["depth"] / 100) for count in range(len(sizes) + 1)]
        assert not before or before.endswith(".") or not after
        assert misses[len(re.findall(r"[^.]+\.?", before))] == min(misses)


@pytest.mark.parametrize("text", [text for text in GENERATED[1:] if "words" not in text])
def test_no_fact_lies_in_the_tokens_that_policies_protect(text):
    for sample in samples(sized(text, 400), samples=25):
        for turn in sample.turns:
            assert score("found", decode(sample.context[4:-64]), turn.expected) == 1


@pytest.mark.parametrize(
    ("text", "facts", "keys", "answers"),
    [("single", 1, 1, 1), ("multi_key", 4, 4, 1), ("multi_value", 4, 1, 4), ("multi_query", 4, 4, 4)],
)
def test_the_expected_codes_are_those_of_the_keys_asked_for(text, facts, keys, answers):
    for sample in samples(text):
        found, (turn,) = codes(sample), sample.turns
        assert (len(found), len(dict(found)), len(turn.expected), turn.new_tokens) == (facts, keys, answers, 128)
        assert sorted(turn.expected) == sorted(code for key, code in found if key in decode(turn.question))
        assert all(re.fullmatch(r"[1-9]\d{6}", code) for code in turn.expected)


def test_a_filler_of_needles_never_repeats_a_key():
    (sample,) = samples("multi_key:filler=needles,value=uuid,length=20000,samples=1")
    found, (turn,) = codes(sample), sample.turns
    assert len(dict(found)) == len(found) > len(words.NOUNS)
    assert [dict(found)[re.search(r"for (\S+)\?", decode(turn.question))[1]]] == turn.expected
    assert uuid.UUID(turn.expected[0]).version == 4


def test_running_the_assignments_in_order_gives_the_expected_variables():
    for sample in samples("variables"):
        values = {}
        for name, source in re.findall(r"Let ([A-Z]{5}) = (\w{5})\.", decode(sample.context)):
            values[name] = source if source.isdigit() else values[source]
        asked = re.search(r"\d{5}", decode(sample.turns[0].question))[0]
        assert [name for name, value in values.items() if value == asked] == sample.turns[0].expected
        assert len(values) == 5


@pytest.mark.parametrize("length", [2000, 9000])
def test_common_words_occur_30_times_and_the_others_3(length):
    for sample in samples(f"common_words:length={length},samples=2"):
        text = decode(sample.context).rpartition(":")[2]
        counts = Counter(text.split())
        assert [text.count(word) for word in sample.turns[0].expected] == [30] * 10
        # The word that fills the last few tokens may be rarer, and cut.
        assert list(counts.values()).count(3) >= len(counts) - 12


def test_frequent_words_fall_with_the_square_of_their_rank():
    for sample in samples("frequent_words:length=4000"):
        ranked = Counter(decode(sample.context).rpartition(":")[2].split()).most_common()
        assert [word for word, _ in ranked[:4]] == ["...", *sample.turns[0].expected]
        assert [count * rank**2 / (4 * ranked[1][1]) for rank, (_, count) in enumerate(ranked[2:5], 3)] == (
            pytest.approx([1, 1, 1], abs=0.04)
        )


def test_no_noun_is_part_of_another():
    assert [noun for noun in words.NOUNS if " ".join(words.NOUNS).count(noun) > 1] == []


def test_the_two_shared_context_modes_ask_for_different_facts():
    for text in ("multi_turn", "multi_request"):
        (sample,) = samples(f"{text}:turns=6,facts=20,samples=1")
        found = dict(codes(sample))
        asked = [re.search(r"for (\S+)\?", decode(turn.question))[1] for turn in sample.turns]
        assert (len(found), len(set(asked))) == (20, 6)
        assert [turn.expected for turn in sample.turns] == [[found[key]] for key in asked]
        assert [decode(turn.gold) for turn in sample.turns] == [
            f" {found[key]}." * (text == "multi_turn") for key in asked
        ]


def test_positions_count_the_history_only_where_it_is_kept():
    turns = [tasks.Turn([1] * 5, ["a"], 20, [2] * 3)] * 3
    assert tasks.Sample([0] * 100, turns).positions == 100 + 8 + 8 + 5 + 19
    assert tasks.Sample([0] * 100, [tasks.Turn([1] * 5, ["a"], 20)] * 3).positions == 124
    assert tasks.Sample([0] * 100, continuation=[1] * 11).positions == 110


@pytest.mark.slow
def test_a_conversation_has_the_ids_that_transformers_gives_it(smollm2):
    oracle = require("transformers").AutoTokenizer.from_pretrained(smollm2)
    sample = task("multi_turn:turns=3").sample(tasks.Prompter.of(resolve(smollm2)), 1, 0)
    ids = sample.context + [token for turn in sample.turns for token in turn.question + turn.gold]
    found = re.findall(r"<\|im_start\|>(user|assistant)\n(.*?)(?:<\|im_end\|>|\Z)", oracle.decode(ids), re.DOTALL)
    messages = [{"role": role, "content": content} for role, content in found]
    assert len(messages) == 6
    assert ids == oracle.apply_chat_template(messages, continue_final_message=True)["input_ids"]


def test_the_question_can_be_compressed_with_the_context_but_for_its_last_token():
    (after,), (inside,) = (samples(f"single:question={mode},samples=1") for mode in ("after", "inside"))
    assert inside.context + inside.turns[0].question == after.context + after.turns[0].question
    assert len(inside.turns[0].question) == 1


def test_the_template_can_be_left_out():
    (chat,), (plain,) = (samples(f"single:chat={chat},samples=1") for chat in ("true", "false"))
    assert re.search(r"\?<\|eot_id\|>\nassistant: The code for \w+ is$", decode(chat.turns[0].question))
    assert re.search(r"\?\nAnswer: The code for \w+ is$", decode(plain.turns[0].question))
    assert decode(plain.context).startswith("<|begin_of_text|>Remember")


def test_a_template_gets_a_fixed_date_and_no_thinking():
    template = "{{ strftime_now('%Y-%m-%d') }} {{ enable_thinking }} " + tiny_tokenizers.LLAMA_TEMPLATE
    assert "2025-01-01 False" in decode(tasks.Prompter(prompter().tokenizer, template).start("Hello"))


def test_a_template_that_loses_the_message_is_refused():
    with pytest.raises(InferProfError, match="chat=false"):
        task("single").sample(tasks.Prompter(prompter().tokenizer, "assistant:"), 0, 0)


def test_a_sample_that_the_model_cannot_hold_is_refused_not_cut():
    positions = samples("single:samples=1")[0].positions
    task("single:samples=1").check(prompter("llama", positions), [42])
    with pytest.raises(InferProfError, match=f"needs {positions} tokens, but the model's context holds"):
        task("single:samples=1").check(prompter("llama", positions - 1), [42])


def test_lists_sweep_and_labels_name_what_was_written():
    swept = tasks.sweep("Multi-Key:length=512, 1024,value=UUID,number", samples=3)
    assert [made.label for made in swept] == [
        f"multi_key:length={length},value={value}" for length in (512, 1024) for value in ("uuid", "number")
    ]
    assert [task(made.label, samples=3) for made in swept] == swept
    assert len(tasks.sweep("ruler:length=2048")) == 7
    assert (task("needle").count, task("needle:samples=1", samples=5).count) == (40, 20)
    with_file = task("perplexity:data=/home/ann/a,b.txt", data="other.txt")
    assert (with_file.label, with_file.options) == (
        "perplexity:data=a,b.txt",
        {"samples": 8, "length": 1024, "scored": 256},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nedle", "Did you mean needle"),
        ("single:lenght=5", "Did you mean length"),
        ("single:value=uid", "Did you mean uuid"),
        ("single:length=4k", "whole number from 1 to 4194304, not '4k'"),
        ("single:samples=0", "samples must be a whole number from 1"),
        ("needle:depth=0.5", "a percentage, must be a whole number from 0 to 100, not '0.5'"),
        ("needle:length=1024,", "needle length must be a whole number"),
        ("multi_turn:turns=1", "turns must be a whole number from 2"),
        ("multi_turn:facts=3", "facts must be a whole number from 4"),
        ("multi_request:question=inside", "before any question is known"),
        ("perplexity:scored=0", "scored must be a whole number from 1"),
        ("longbench", "needs the option task"),
        ("longbench:task=qaspr", "Did you mean qasper"),
        ("longbench:task=dureader", "Chinese"),
    ],
)
def test_a_bad_task_is_named(text, message):
    with pytest.raises(InferProfError, match=message):
        tasks.sweep(text)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["single", "multi_turn"])
def test_a_small_real_model_can_answer(smollm2, text):
    """`test_kv.py` has it find a needle."""
    model = infer_prof.load(smollm2, threads=1)
    sample = task(sized(text, 256)).sample(tasks.Prompter.of(resolve(smollm2)), 42, 0)
    *history, turn = sample.turns
    prompt = sample.context + [token for past in history for token in past.question + past.gold] + turn.question
    assert score("found", model.decode(model.generate(prompt, 12)), turn.expected) == 1
