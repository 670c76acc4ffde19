"""GLM-5.2's template over a seeded vocabulary of its kind, judged by transformers and `tokenizers`."""

import itertools
import json
import random

import pytest
from families import GLM
from rendering import TEXTS, random_chat, said
from test_chat import reference_prompt, render_cases
from test_tokenizer import LLAMA3_PATTERN, random_texts, split_by, train
from tokenizers import AddedToken, Regex, Tokenizer, processors
from transformers import PreTrainedTokenizerFast

SETTINGS = {
    "reasoning_effort": [None, "low", "high", "max"],
    "enable_thinking": [None, True, False],
    "clear_thinking": [None, True, False],
}


@pytest.fixture(scope="module")
def folder(shared, tmp_path_factory):
    made = train(split_by(Regex(LLAMA3_PATTERN)), ignore_merges=True)
    made.add_special_tokens(GLM.special)
    made.add_tokens([AddedToken(marker, normalized=False) for marker in GLM.markers])
    made.post_processor = processors.ByteLevel(add_prefix_space=True, trim_offsets=False)
    spec = json.loads(made.to_str())
    # With half the merges gone, ignore_merges matters.
    spec["model"]["merges"] = spec["model"]["merges"][::2]
    path = tmp_path_factory.mktemp("glm")
    (path / "tokenizer.json").write_text(json.dumps(spec))
    (path / "chat_template.jinja").write_text(GLM.template(shared))
    return path


def test_text_and_ids_under_every_setting(build_dir, shared, folder):
    rng, cases = random.Random(10), []
    texts = TEXTS + random_texts(10, ["1234567", "किताब"], count=20)
    for values in itertools.product(*SETTINGS.values()):
        messages, tools = random_chat(rng, rng.randrange(2, 7), texts)
        kwargs = {name: value for name, value in zip(SETTINGS, values, strict=True) if value is not None}
        cases.append({"messages": messages, "tools": tools, "kwargs": kwargs, "add_generation_prompt": True})
    reference = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    merging = Tokenizer.from_file(str(folder / "tokenizer.json"))
    merging.model.ignore_merges = False
    answers = render_cases(build_dir, cases, folder=folder, tokenize=True, parse_quoted=True)
    for case, answer in zip(cases, answers, strict=True):
        text = reference_prompt(reference, case, GLM.template(shared))
        assert answer.get("text") == text
        assert answer["ids"] == reference.encode(text)
    assert any(answer["ids"] != merging.encode(answer["text"]).ids for answer in answers)


def test_turns_open_with_their_own_tokens(build_dir, folder):
    [answer] = render_cases(build_dir, [{"messages": [said("user", "Hi")]}], folder=folder, tokenize=True)
    made = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert answer["turns"] == [made.token_to_id(name) for name in ("<|user|>", "<|assistant|>")]
