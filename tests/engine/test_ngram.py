"""`ngram_draft` and the torch version of its rule, against brute force."""

import random

import infer_prof
import numpy as np
import pytest
from infer_prof import InferProfError, _core, ngram_draft
from infer_prof.engine import drafters
from infer_prof.engine.ngram import SEARCHES
from support.drafts import draft_of, within
from support.peers import require

TEN = list(range(101, 111))
# Ids that agree in their low bytes, and the ends of the range.
ALPHABET = [0, 2**32 - 1, 1, 256, 65_536, 2**31, 2**31 + 1]


def texts(rng, rows, longest, alphabet=ALPHABET):
    """Few letters give many matches. More give late ones, past several of the scan's vectors."""
    letters = alphabet[: rng.randint(1, len(alphabet))]
    return [
        [rng.choices(letters, k=rng.choice([rng.randint(0, 5), rng.randint(0, longest)])) for _ in range(rows)]
        for _ in ("prompts", "generated")
    ]


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    torch = require("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch finds no cuda device")
    return request.param


@pytest.mark.slow
def test_drafts_and_the_budget_match_brute_force():
    rng, drafted, cut = random.Random(0), 0, 0
    for _ in range(500):
        rows = rng.randint(1, 5)
        prompts, generated = texts(rng, rows, 300)
        max_ngram, max_draft = rng.choice([1, 2, 3, 4, 5, 9, 64]), rng.randint(0, 20)
        budget = rng.choice([None, rng.randint(0, 40)])
        limits = [len(text) + rng.choice([1000, rng.randint(0, 5)]) for text in generated]
        own = rng.choices([1, 0, 7], [6, 1, 1], k=rows)
        wanted = [
            draft_of(prompt, text, max_ngram, min(max_draft, limit - len(text) - 1)) if tokens == 1 else []
            for prompt, text, limit, tokens in zip(prompts, generated, limits, own, strict=True)
        ]
        extras = {"finished": [tokens == 0 for tokens in own], "prefilling": [7 * (tokens == 7) for tokens in own]}
        granted, sizes = within(budget, wanted, own), (max_ngram, max_draft, budget)
        for search in SEARCHES:
            assert ngram_draft(prompts, generated, *sizes, new_tokens=limits, search=search, **extras) == granted, (
                search
            )
        drafted, cut = drafted + any(granted), cut + (granted != wanted)
    assert drafted > 250 and cut > 30


@pytest.mark.parametrize("search", SEARCHES)
def test_a_match_is_found_at_every_offset(search):
    prompts = [[9] * start + [1, 2, 3, start] + [9] * (150 - start) for start in range(151)]
    assert ngram_draft(prompts, [[1, 2, 3]] * 151, max_draft=1, search=search) == [[start] for start in range(151)]


def test_an_index_that_grows_token_by_token_matches_brute_force():
    rng = random.Random(1)
    for _ in range(20):
        (prompts, generated), max_ngram = texts(rng, 3, 40), rng.choice([1, 3, 6, 20])
        rows = ([np.array(row, np.uint32) for row in part] for part in (prompts, generated))
        batch = _core.NgramBatch(*rows, max_ngram, [4] * 3, [1] * 3)
        for _ in range(80):
            tokens = rng.choices(ALPHABET[:4], k=3)
            batch.time_appending("index", None, np.array([tokens], np.uint32))
            generated = [[*text, token] for text, token in zip(generated, tokens, strict=True)]
            assert batch.draft("index", None) == [
                draft_of(*row, max_ngram, 4) for row in zip(prompts, generated, strict=True)
            ]


@pytest.mark.parametrize(
    ("prompt", "generated", "expected"),
    [
        pytest.param([1, 2, 7, 1, 2, 8], [1, 2], [7, 1, 2, 8], id="leftmost, cut at the prompt's end"),
        pytest.param([2, 7], [1, 2, 8, 1, 2], [8, 1, 2], id="a longer match in the generated text comes first"),
        pytest.param([1, 2, 7], [1, 2, 8, 1, 2], [7], id="the prompt comes first at one length"),
        pytest.param([5, 1, 2], [1, 2], [], id="nothing follows in the prompt"),
        pytest.param([2, 7, 1, 2, 8, 1], [2], [7, 1, 2, 8, 1], id="the query is generated tokens alone"),
        pytest.param([2, 7, 1], [2, 8, 1, 2], [7, 1], id="no match spans the boundary"),
        pytest.param([1, 2, 3], [], [], id="nothing generated"),
    ],
)
def test_the_rule_by_example(prompt, generated, expected):
    assert ngram_draft([prompt], [generated]) == [expected]


@pytest.mark.parametrize(
    ("rows", "budget", "lengths"),
    [
        (8, 32, [11, 11, 5] + [1] * 5),
        (8, 16, [9] + [1] * 7),
        (8, 64, [11] * 5 + [7, 1, 1]),
        (8, 9, [2] + [1] * 7),
        (8, 3, [1] * 8),
        (128, 128, [1] * 128),
        (128, 256, [11] * 12 + [9] + [1] * 115),
        (128, None, [11] * 128),
    ],
)
def test_the_budget_goes_in_row_order(rows, budget, lengths):
    drafts = ngram_draft([[1, 2, 3, *TEN, 0]] * rows, [[1, 2, 3]] * rows, budget=budget)
    assert drafts == [TEN[: length - 1] for length in lengths]


def test_rows_may_be_arrays_or_any_iterables():
    prompts, generated = np.array([[1, 9, 2, 9], [4, 9, 5, 9]]), np.array([[1], [4]], np.int16)
    assert ngram_draft(prompts[:, ::2], generated) == [[2], [5]]
    assert ngram_draft((iter(row) for row in prompts), [(1,), range(4, 5)], new_tokens=3) == [[9], [9]]
    assert ngram_draft(prompts, generated, finished=np.array([True, False])) == [[], [9, 5, 9]]
    assert ngram_draft([], []) == []
    assert "ngram_draft" in infer_prof.__all__


def test_rows_may_be_tensors(device):
    torch = require("torch")
    prompts, generated = torch.tensor([[1, 2], [4, 5]], device=device), torch.tensor([[1], [4]], device=device)
    assert ngram_draft(prompts, list(generated), new_tokens=torch.tensor([9, 2], device=device)) == [[2], []]
    with pytest.raises(InferProfError, match="whole numbers"):
        ngram_draft(prompts.bfloat16(), generated)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [1, 2]}, r"prompts\[0\] must be a row.*single sequence"),
        ({"prompts": "text"}, "prompts must hold a row"),
        ({"prompts": ["text"]}, "Model.encode"),
        ({"generated": None}, "generated must hold a row"),
        ({"generated": [[1], [2]]}, "generated has length 2, but prompts has length 1"),
        ({"generated": [[1.5]]}, "whole numbers"),
        ({"generated": [[[1], [2, 3]]]}, r"generated\[0\] must be an array of whole numbers"),
        ({"generated": [[[1], [2]]]}, "flat row"),
        ({"generated": [[2**70]]}, "whole numbers"),
        ({"generated": [[1, -1]]}, "holds -1.*padding"),
        ({"generated": [[2**32]]}, "holds 4294967296"),
        ({"max_ngram": 0}, "max_ngram must be a whole number from 1 to 64"),
        ({"max_draft": -1}, "max_draft must be"),
        ({"budget": 2.5}, "budget must be"),
        ({"search": "indx"}, "Did you mean index"),
        ({"new_tokens": [1, 2]}, "new_tokens has length 2"),
        ({"finished": [3]}, "True or False"),
        ({"prefilling": [True]}, "prefilling must be a whole number"),
        ({"finished": [True], "prefilling": [4]}, "both finished and prefilling"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InferProfError, match=message):
        ngram_draft(**{"prompts": [[1, 2]], "generated": [[1]]} | arguments)


def test_the_drafter_is_parsed():
    assert drafters.parse("ngram:max_ngram=5,max-draft=7,adaptive=off") == drafters.Ngrams(5, 7, False)
    assert drafters.parse("ngram").adaptive
    for text, message in [
        ("ngrams", "Did you mean ngram"),
        ("ngram:max_draft=16", "from 1 to 15"),
        ("ngram:max_ngram=65", "from 1 to 64"),
        ("ngram:draft=3", "Did you mean max_draft"),
        (True, "is a str"),
    ]:
        with pytest.raises(InferProfError, match=message):
            drafters.parse(text)


def test_the_torch_version_matches_brute_force(device):
    from infer_prof.commands.draft.torch_search import TorchBatch

    rng = random.Random(2)
    for _ in range(200):
        prompts, generated = texts(rng, 4, 40, range(5))
        max_ngram, max_draft, budget = rng.randint(1, 5), rng.randint(1, 8), rng.randint(0, 30)
        wanted = [draft_of(*row, max_ngram, max_draft) for row in zip(prompts, generated, strict=True)]
        batch = TorchBatch(prompts, generated, max_ngram, max_draft, device)
        assert batch.drafts(budget) == within(budget, wanted, [1] * 4)
    copied, drafts = batch.round_trip()()
    assert (copied.device.type, drafts.device.type) == ("cpu", device)
    assert copied.tolist() == batch.text.tolist()
