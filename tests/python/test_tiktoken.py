"""Kimi's tiktoken.model, judged by the `tiktoken` package."""

import json
import random
import unicodedata

import pytest
from kimi_vocabulary import K3_CONTROLS, Reference, seeded_tokens, write_folder
from rendering import render_all, said
from test_tokenizer import SAMPLES, Pair, random_texts

CASED = [
    "HTTPServer",
    "camelCase",
    "ǅ",
    "ʰ",
    "ª",
    "A",
    "Z",
    "É",
    "'S",
    "'ſ",
    "'Re",
    "々",
    "〇",
    "⺀",
    "の",
    "ー",
]
TEXTS = SAMPLES[:10] + SAMPLES[11:] + random_texts(0, CASED, 2000)
BYTES = [bytes([byte]) for byte in range(256)]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    runs = [unit * 12 for unit in ("a", "A", " ", "\n", "中", "\x1c", "ab ")]
    return write_folder(tmp_path_factory.mktemp("tiktoken"), seeded_tokens(TEXTS + runs * 50, 20_000))


@pytest.fixture(params=["seeded", "golden"])
def folder(request):
    if request.param == "seeded":
        return request.getfixturevalue("seeded")
    return request.getfixturevalue("shared") / "models/golden/kimi-k3-tiny"


def differing(pair, texts, encode):
    answers = pair.ask({"text": text, "add_special": True} for text in texts)
    return [text[:80] for text, answer in zip(texts, answers, strict=True) if answer != {"ids": encode(text)}]


def test_ids_equal_the_reference(build_dir, folder):
    reference = Reference(folder)
    model = reference.model
    names = list(reference.controls)
    texts = TEXTS + random_texts(1, CASED + names[:12] + [name[:-1] for name in names[:6]], 1500)
    texts += [model.decode([token]) for token in range(0, model.n_vocab, 1 + model.n_vocab // 3000)]
    assert differing(Pair(build_dir, folder), texts, lambda t: model.encode(t, allowed_special="all")) == []


def test_text_equals_the_reference(build_dir, folder):
    model = Reference(folder).model
    rng = random.Random(2)
    id_lists = [rng.choices(range(model.n_vocab), k=rng.randrange(12)) for _ in range(500)]
    id_lists.append(list(range(model.n_vocab)))
    expected = [model.decode(ids) for ids in id_lists]
    pair = Pair(build_dir, folder)
    assert [answer["text"] for answer in pair.ask({"ids": ids} for ids in id_lists)] == expected
    assert ["".join(answer["pieces"]) for answer in pair.ask({"stream": ids} for ids in id_lists)] == expected


def test_tags_outlast_the_skipping_of_special_tokens(build_dir, tmp_path):
    pair = Pair(build_dir, write_folder(tmp_path, BYTES))
    assert pair.ask([{"ids": [97, *range(256, 270)], "skip_special": True}, {"added": "<|sep|>"}]) == [
        {"text": "a<|open|><|close|><|sep|>"},
        {"id": 261, "size": 512, "base_size": 256},
    ]


def test_a_template_in_the_folder_is_rendered_over_it(build_dir, tmp_path):
    """As in Kimi-Linear's folder."""
    names = ["<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>"]
    reference = Reference(write_folder(tmp_path, seeded_tokens(TEXTS, 1000), dict.fromkeys(names, True)))
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ '<|im_user|>' if m.role == 'user' else '<|im_assistant|>' }}"
        "{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
    )
    text = "It ends with <|im_end|> or <|reserved_token_1200|>."
    request = {"folder": tmp_path, "tokenize": True, "messages": [said("user", text)]}
    [answer] = render_all(build_dir, [request])
    end, user, assistant, middle = map(reference.controls.get, names)
    assert answer["ids"] == [user, *reference.plain("user"), middle, *reference.plain(text), end]
    assert answer["turns"] == [user, assistant]


def test_long_text_is_cut_where_the_reference_cuts_it(build_dir, tmp_path):
    units = ["a", " ", "中", "\x1c"]
    tokens = [(unit * n).encode() for unit in units for n in (2, 3)] + [b"\xe4\xb8", "中".encode(), b"ab"]
    reference = Reference(write_folder(tmp_path, BYTES + tokens))
    texts = [f"b{unit * n}" for unit in units for n in (24_999, 25_000, 25_002, 50_003)]
    texts += ["a" * 20_001 + "\x1c" + "a" * 20_000, " " * 20_001 + "\x1c" + " " * 20_000]
    # The count of characters goes on through the cut in a run, and a run's count starts again at its cut.
    texts += ["中" * 29_999 + " ab" * 123_000 + " " + "a" * 30_001]
    assert differing(Pair(build_dir, tmp_path), texts, reference.plain) == []
    assert sum(reference.plain(text) != reference.model.encode_ordinary(text) for text in texts) >= 4


@pytest.mark.full
def test_hostile_runs_equal_the_reference(build_dir, seeded):
    units = ["a", "A", "ªA", " ", " \n", "\n", "中", "\u0301", "A\u0301", "1", "'", "<|open", " " * 999 + "x"]
    texts = [unit * (900_000 // len(unit)) + "!" for unit in units]
    assert differing(Pair(build_dir, seeded), texts, Reference(seeded).plain) == []


@pytest.mark.full
def test_every_old_character_equals_the_reference(build_dir, tmp_path):
    """Any two bytes merge, so that ids show where the text was split."""
    pairs = [bytes([left, right]) for left in range(256) for right in range(256)]
    edges_first = sorted(pairs, key=lambda pair: 0x80 <= pair[1] < 0xC0)
    reference = Reference(write_folder(tmp_path, BYTES + edges_first))
    chars = [chr(c) for c in range(0x30000) if unicodedata.ucd_3_2_0.category(chr(c)) not in ("Cn", "Cs")]
    texts = [f"a{c}A{c}{c}a {c}1{c}中{c}.{c}\nx'{c}" for c in chars]
    assert differing(Pair(build_dir, tmp_path), texts, reference.plain) == []


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.rstrip(),
        lambda text: text.replace(b" ", b"\t").replace(b"\n", b" \n\n "),
        lambda text: b"\n".join(reversed(text.splitlines())),
    ],
)
def test_the_lines_may_be_laid_out_freely(build_dir, tmp_path, respell):
    file = write_folder(tmp_path, [*BYTES, b"ab"]) / "tiktoken.model"
    file.write_bytes(respell(file.read_bytes()))
    assert Pair(build_dir, tmp_path).ask([{"text": "abc[BOS]"}]) == [{"ids": [256, 99, 257]}]


def refusal(build_dir, folder):
    done = Pair(build_dir, folder).run([])
    assert done.returncode == 1
    return done.stderr.decode()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"YQ==", "line 98: a token in base64"),
        (b"Y!== 97", "line 98: a token in base64"),
        (b"YQ== -97", "line 98: a token in base64"),
        (b"YQ== 97 1", "line 98: a token in base64"),
        (b"YQ==\0 97", "line 98: this is not a text file"),
        (b"YQ== 99999999999999999999", "line 98: the rank must be at most"),
        (b"YQ== 5", "line 98: another token has the rank 5"),
        (b"QQ== 97", "line 98: the token already has the rank 65"),
        (b"", "no token has the rank 97"),
        (b"YWI= 97", "the byte 0x61 has no token"),
    ],
)
def test_a_bad_line_is_refused(build_dir, tmp_path, line, cause):
    file = write_folder(tmp_path, BYTES) / "tiktoken.model"
    file.write_bytes(file.read_bytes().replace(b"YQ== 97", line))
    assert f"tiktoken.model: {cause}" in refusal(build_dir, tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tokenizer_class": "QWenTokenizer"}, "tokenizer_class is QWenTokenizer"),
        ({"tokenizer_class": None}, "tokenizer_class is not given"),
        ({"added_tokens_decoder": None}, "names the control tokens"),
        ({"added_tokens_decoder": {"512": {"content": "x"}}}, "since tiktoken.model has 256 tokens"),
        ({"added_tokens_decoder": {"255": {"content": "x"}}}, "from 256 to 511"),
        ({"added_tokens_decoder": {"256": {}}}, "needs a content"),
        ({"added_tokens_decoder": {"256": {"content": "x"}, "257": {"content": "x"}}}, "two ids"),
    ],
)
def test_a_bad_config_is_refused(build_dir, tmp_path, config, cause):
    message = refusal(build_dir, write_folder(tmp_path, BYTES, K3_CONTROLS, **config))
    assert "tokenizer_config.json" in message and cause in message


def test_missing_contents_are_named(build_dir, tmp_path):
    file = write_folder(tmp_path, BYTES) / "tiktoken.model"
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 2795286\n")
    assert "Git LFS pointer" in refusal(build_dir, tmp_path)
    file.write_text("")
    assert "tiktoken.model: the file is empty" in refusal(build_dir, tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    assert "tokenizer_config.json" in refusal(build_dir, tmp_path)


def test_a_tokenizer_json_comes_first(build_dir, tmp_path):
    (write_folder(tmp_path, BYTES) / "tokenizer.json").write_text(json.dumps({}))
    assert "tokenizer.json: model" in refusal(build_dir, tmp_path)
