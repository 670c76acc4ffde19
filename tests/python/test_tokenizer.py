"""The tokenizer and the text stream, judged by Hugging Face's `tokenizers`."""

import gzip
import json
import random
import subprocess
import unicodedata
from itertools import pairwise
from pathlib import Path
from string import ascii_letters

import pytest
from matrices import quick_and_full
from safetensors import safe_open
from token_classes import token_classes
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN3_PATTERN = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
LLAMA3_PATTERN = QWEN3_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
HAN_PATTERN = r"\p{Han}+|[\p{Lu}\p{Lo}&&[^\p{Han}]]*[\p{Ll}\p{Lo}\p{M}&&[^\p{Han}]]+|\d+|" + SPACES

SAMPLES = [
    "",
    "The keeper's lamp WON'T go out; they'll've trimmed it 1,234,567.89 times.",
    "  two spaces,\ttab \r\n\r\n  blank lines   \n trailing   ",
    "Größenwahn, déjà vu, Ærøskøbing, İstanbul, l'ſ",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \u2126 \u0958 \u0344 \ufb2c \u1100\u1161\u11a8 가\u11a7",
    "今天天气很好。我们去公园吧！々〆 東京タワーへ行きます、ｶﾀｶﾅ 안녕하세요",
    "किताब पढ़ो น้ำ ที่นี่ مَرْحَبًا שָׁלוֹם Привет, мир! Γειά σου",
    "𠮷🦩 👩‍👩‍👧 🇳🇴 ① ² ½ Ⅷ ٣٤٥ ９",
    "nul\0 bell\a \x04\x1c\x1f \x85 \xa0 \u180e  \u180e \u2028 \u200b \u3000 \ufeff \ufffd",
    "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think> <|im_ <|endoftext|>",
    Path(__file__).read_text(encoding="utf-8"),
    (Path(__file__).parents[2] / "include/kaon.h").read_text(encoding="utf-8"),
]
FRAGMENTS = [*" \n\r\t'_.,0129", "  ", "'s", "'LL", "the", " and", "ing", "\u0301", "\u0323", "é", "中", "。"]


def random_texts(seed, extra, count=300):
    """Characters come from Unicode 3.2, on which the libraries of both sides agree."""
    rng = random.Random(seed)

    def part():
        while rng.random() < 0.3:
            char = chr(rng.randrange(rng.choice([0x80, 0x500, 0x3400, 0x20000])))
            if unicodedata.ucd_3_2_0.category(char) not in ("Cn", "Cs"):
                return char
        return rng.choice(extra if extra and rng.random() < 0.2 else FRAGMENTS)

    return ["".join(part() for _ in range(rng.randrange(30))) for _ in range(count)]


def split_by(pattern, behavior="isolated", invert=False, prefix_space=False):
    cut = pre.Split(pattern, behavior, invert)
    return pre.Sequence([cut, pre.ByteLevel(add_prefix_space=prefix_space, use_regex=False)])


def train(pre_tokenizer, normalizer=None, **settings):
    made = Tokenizer(models.BPE(**settings))
    made.normalizer = normalizer
    made.pre_tokenizer = pre_tokenizer
    made.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=pre.ByteLevel.alphabet())
    made.train_from_iterator(SAMPLES[:10] * 3 + SAMPLES[11:] + random_texts(0, []), trainer)
    return made


def qwen3_style():
    made = train(split_by(Regex(QWEN3_PATTERN)), normalizers.NFC())
    made.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    made.add_tokens([AddedToken("<think>", normalized=False)])
    return json.loads(made.to_str())


def llama3_style():
    made = train(split_by(Regex(LLAMA3_PATTERN)), ignore_merges=True)
    made.add_special_tokens(["<|begin|>", "<|end|>"])
    around = [(name, made.token_to_id(name)) for name in ("<|begin|>", "<|end|>")]
    template = processors.TemplateProcessing(single="<|begin|> $A <|end|>", special_tokens=around)
    made.post_processor = processors.Sequence([processors.ByteLevel(), template])
    spec = json.loads(made.to_str())
    # The older spelling, and with half the merges gone so that ignore_merges matters.
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"][::2]]
    return spec


def flagged_style():
    made = train(pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)]), normalizers.NFC())
    made.add_tokens(
        [
            AddedToken("<l>", lstrip=True),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<r><l>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("ing", single_word=True),
            AddedToken("中e\u0301", normalized=True),
            AddedToken("a\u0323", normalized=False),
            AddedToken("é9"),
        ]
    )
    return json.loads(made.to_str())


def cut_style(*split, **settings):
    return lambda: json.loads(train(split_by(*split, **settings)).to_str())


STYLES = {
    "qwen3": qwen3_style,
    "llama3": llama3_style,
    "flagged": flagged_style,
    "han": cut_style(Regex(HAN_PATTERN)),
    "matches_only": cut_style(Regex(r"\p{L}+|\s"), "removed", invert=True),
    "literal": cut_style(".", "removed", prefix_space=True),
    "empty_matches": cut_style(Regex(r"\d*")),
}
PUBLISHED = ["qwen3.5", "qwen3.5-tiny", "deepseek-v4.1-tiny", "smollm2"]


class Pair:
    """Our tokenizer and the reference, on one folder."""

    def __init__(self, build_dir, folder):
        self.command = [build_dir / "drive_tokenize", folder]
        self.file = folder / "tokenizer.json"

    def run(self, requests):
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        return subprocess.run(self.command, input=lines.encode(), capture_output=True, timeout=120)

    def ask(self, requests):
        done = self.run(requests)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def reference(self):
        return Tokenizer.from_file(str(self.file))


@pytest.fixture(scope="module")
def write(build_dir, tmp_path_factory):
    def write_folder(spec, config=None):
        folder = tmp_path_factory.mktemp("tokenizer")
        (folder / "tokenizer.json").write_bytes(
            spec if isinstance(spec, bytes) else json.dumps(spec).encode()
        )
        if config is not None:
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return Pair(build_dir, folder)

    return write_folder


@pytest.fixture
def pair(request, build_dir, write):
    name = request.param
    if name in STYLES:
        return write(STYLES[name]())
    if name == "smollm2":
        return Pair(build_dir, request.getfixturevalue("smollm2"))
    published = request.getfixturevalue("shared") / "models"
    if name == "qwen3.5":
        packed = published / "configs/Qwen3.5-tokenizer.reconstructed.json.gz"
        return write(gzip.decompress(packed.read_bytes()))
    return Pair(build_dir, published / "golden" / name)


@pytest.fixture(scope="module")
def small_spec():
    return json.dumps(qwen3_style())


@pytest.mark.parametrize("pair", [*STYLES, *PUBLISHED], indirect=True)
def test_ids_and_text_equal_the_reference(pair):
    reference = pair.reference()
    added = reference.get_added_tokens_decoder()
    texts = SAMPLES + random_texts(1, [token.content for token in added.values()], 1000)
    texts += [
        unit * 3000 + tail for unit in ("a", " ", "\n", "中", "=-", "\u0301\u0323") for tail in ("", "x")
    ]
    rng = random.Random(2)
    size = reference.get_vocab_size()
    pools = [range(256), range(256), range(size + 5), list(added) or [0]]
    id_lists = [[rng.choice(rng.choice(pools)) for _ in range(rng.randrange(12))] for _ in range(1000)]
    id_lists.append(list(range(size)))
    # Some tokens have no merge that makes them, so their own text must give other ids.
    texts += [reference.decode([token]) for token in rng.sample(range(size), min(size, 5000))] * 2

    cases = []
    for index, text in enumerate(texts):
        special = index % 2 == 0
        ids = reference.encode(text, add_special_tokens=special).ids
        cases.append(({"text": text, "add_special": special}, {"ids": ids}))
    for index, ids in enumerate(id_lists):
        skip = index % 2 == 1
        cases.append(({"ids": ids, "skip_special": skip}, {"text": reference.decode(ids, skip)}))
    for (request, expected), answer in zip(cases, pair.ask(request for request, _ in cases), strict=True):
        assert answer == expected, request


@pytest.mark.full
@pytest.mark.parametrize("pair", ["qwen3.5", "han"], indirect=True)
def test_every_old_character_equals_the_reference(pair):
    chars = [chr(c) for c in range(0x30000) if unicodedata.ucd_3_2_0.category(chr(c)) not in ("Cn", "Cs")]
    texts = [f"a{c}{c} {c}1'{c}\u0323가{c}" for c in chars]
    expected = pair.reference().encode_batch(texts)
    answers = pair.ask({"text": text} for text in texts)
    assert [
        c for c, ours, theirs in zip(chars, answers, expected, strict=True) if ours["ids"] != theirs.ids
    ] == []


@pytest.mark.parametrize("megabytes", [0.5, pytest.param(4, marks=pytest.mark.full)])
@pytest.mark.parametrize("pair", ["qwen3", "han"], indirect=True)
def test_long_runs_come_back_whole(pair, megabytes):
    units = ["a", " ", " \n", "中", "\u0301\u0323"]
    texts = [unit * int(megabytes * 2**20 / len(unit.encode())) + "!" for unit in units]
    encoded = pair.ask({"text": text} for text in texts)
    assert not any("error" in answer for answer in encoded)
    normalizer = pair.reference().normalizer
    expected = [normalizer.normalize_str(text) if normalizer else text for text in texts]
    assert [answer["text"] == text for answer, text in zip(pair.ask(encoded), expected, strict=True)] == [
        True
    ] * 5


@pytest.mark.parametrize("pair", ["qwen3", "han"], indirect=True)
def test_long_pieces_merge_in_the_references_order(pair):
    """Within one piece, merges of a rank come both in order and out of it."""
    rng = random.Random(0)
    texts = ["".join(rng.choices(letters, k=20000)) for letters in ["l", "el", "aeinrst", " \n", "=-"]]
    wanted = [pair.reference().encode(text, add_special_tokens=False).ids for text in texts]
    assert [answer["ids"] for answer in pair.ask({"text": text} for text in texts)] == wanted


def with_merges(merges, lacking=""):
    tokens = [char for char in sorted(pre.ByteLevel.alphabet()) if char not in lacking]
    tokens += [left + right for left, right in merges]
    made = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    made.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = decoders.ByteLevel()
    return made


# No pair of neighbours comes twice in it, so merging from the right makes its first token depend on its end.
CHAIN = "".join(a + "".join(a + b for b in ascii_letters[i + 1 :]) for i, a in enumerate(ascii_letters))
LONG_PIECES = {
    "far_reach": (
        with_merges(list(pairwise(CHAIN))[::-1]),
        ["." * lead + CHAIN[:end] for lead in (7000, 7001, 15000) for end in (-1, -2)],
    ),
    "huge_tokens": (with_merges([("a" * 2**n,) * 2 for n in range(15)]), ["a" * 50000, "b" + "a" * 50000]),
    "dropped_bytes": (with_merges([("a", "b")], lacking="c"), ["ab" * 9000 + "acb" * 9000, "c" * 9000]),
    "near_the_windows_size": (with_merges([("a", "b")]), [("ab" * 9000)[:n] for n in (8192, 8193, 15873)]),
}


@pytest.mark.parametrize("name", LONG_PIECES)
def test_the_windows_of_a_long_piece_change_no_token(write, name):
    reference, texts = LONG_PIECES[name]
    answers = write(reference.to_str().encode()).ask({"text": text} for text in texts)
    assert answers == [{"ids": reference.encode(text).ids} for text in texts]


def test_a_pattern_that_explodes_gives_an_error(write, small_spec):
    spec = json.loads(small_spec)
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"(a|aa)+\d"}
    assert "gave up" in write(spec).ask([{"text": "a" * 200}])[0]["error"]


def test_tokens_that_only_the_config_lists(write, small_spec):
    spec = json.loads(small_spec)
    base, last = len(spec["model"]["vocab"]), spec["added_tokens"][-1]["id"]
    listed = {last: {"content": "<renamed>"}, last + 3: {"content": "<|audio|>", "special": True}}
    requests = [
        {"added": "<|audio|>"},
        {"added": "<renamed>"},
        {"text": "<think><|audio|>"},
        {"ids": [last, last + 1, last + 3, -1]},
        {"ids": [last, last + 3], "skip_special": True},
    ]
    assert write(spec, {"added_tokens_decoder": listed}).ask(requests) == [
        {"id": last + 3, "size": last + 4, "base_size": base},
        {"id": -1, "size": last + 4, "base_size": base},
        {"ids": [last, last + 3]},
        {"text": "<think><|audio|>"},
        {"text": "<think>"},
    ]


SPLIT = "pre_tokenizer.pretokenizers.0"
BAD_FILES = [
    ("model", None, "model: vocab"),
    ("model.type", "Unigram", "Unigram"),
    ("model.byte_fallback", True, "byte_fallback"),
    ("model.dropout", 0.1, "dropout"),
    ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
    ("model.vocab.a", -1, 'the id of "a"'),
    ("model.vocab.a", 2**40, 'the id of "a"'),
    ("model.vocab.a", 0, "of another token"),
    ("model.merges", {}, "merges must be an array"),
    ("model.merges.3", "ab", "merges[3] must be two"),
    ("model.merges.3", ["a", 1], "merges[3] must be two"),
    ("model.merges.3", "~ ~", "not in vocab"),
    ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFKC"}]}, "NFKC"),
    ("pre_tokenizer", None, "pre_tokenizer"),
    ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
    ("pre_tokenizer", {"type": "Digits"}, "must be ByteLevel"),
    (SPLIT, {"type": "ByteLevel"}, "after ByteLevel"),
    (SPLIT + ".behavior", "MergedWithNext", "MergedWithNext"),
    (SPLIT + ".pattern", "a", "needs a pattern"),
    (SPLIT + ".pattern.Regex", "(a", "parenthesis"),
    (SPLIT + ".pattern.Regex", "[a", "not closed"),
    (SPLIT + ".pattern.Regex", "a\\", "escape"),
    (SPLIT + ".pattern.Regex", r"\p{L", "braces"),
    (SPLIT + ".pattern.Regex", r"\h+", r"\h"),
    (SPLIT + ".pattern.Regex", r"\d{1,3}+", "}+"),
    (SPLIT + ".pattern.Regex", "[a[b]]", "nested"),
    (SPLIT + ".pattern.Regex", "[a&&b]", "&&"),
    ("decoder", {"type": "WordPiece"}, "WordPiece"),
    ("added_tokens", "x", "added_tokens"),
    ("added_tokens.0.content", "", "needs an id and a content"),
    ("added_tokens.0.id", 5, "of another token"),
    ("added_tokens.0.lstrip", "yes", "lstrip"),
    ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
    ("post_processor", {"type": "TemplateProcessing", "single": []}, "hold the text once"),
    ("post_processor", {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]}, "<s>"),
]


@pytest.mark.parametrize(("path", "value", "cause"), BAD_FILES)
def test_a_bad_file_is_refused_by_name(write, small_spec, path, value, cause):
    spec = parent = json.loads(small_spec)
    *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    for step in steps:
        parent = parent[step]
    parent[last] = value
    done = write(spec).run([])
    assert done.returncode == 1
    assert "tokenizer.json" in done.stderr.decode() and cause in done.stderr.decode()


def test_unreadable_files_are_named(write, small_spec, build_dir, tmp_path):
    assert b"not valid JSON" in write(small_spec[:-100].encode()).run([]).stderr
    assert b"cannot read" in Pair(build_dir, tmp_path).run([]).stderr
    config = {"added_tokens_decoder": {"first": {"content": "x"}}}
    assert b"tokenizer_config.json" in write(small_spec.encode(), config).run([]).stderr


def cut_at_stop(text, stops, include):
    """The stop string that ends first wins, and the longest of those."""
    found = [(text.find(stop) + len(stop), -len(stop), stop) for stop in stops if stop in text]
    if not found:
        return text, None
    end, _, stop = min(found)
    return text[: end if include else end - len(stop)], stop


def test_streamed_text_equals_unstreamed_at_every_split(write, small_spec):
    pair = write(small_spec.encode())
    reference = pair.reference()
    rng = random.Random(3)
    streams = [reference.encode(text).ids for text in SAMPLES[1:10]]
    streams += [[rng.randrange(reference.get_vocab_size()) for _ in range(20)] for _ in range(30)]
    streams += [[rng.randrange(256) for _ in range(20)] for _ in range(30)]
    requests = [
        {"stream": ids[:end], "skip_special": end % 2 == 0} for ids in streams for end in range(len(ids) + 1)
    ]
    for request, answer in zip(requests, pair.ask(requests), strict=True):
        assert "".join(answer["pieces"]) == reference.decode(request["stream"], request["skip_special"])
        assert answer["pieces"][-1] in ("", "\ufffd")


def test_stop_strings_cut_as_a_search_of_the_whole_text_does(write, small_spec):
    pair = write(small_spec.encode())
    reference = pair.reference()
    rng = random.Random(4)

    def word(longest):
        return "".join(rng.choices(["t", "h", "th", " the", "中", "🦩"], k=rng.randint(1, longest)))

    requests = []
    for index in range(2000):
        ids = [token for _ in range(8) for token in reference.encode(word(4)).ids]
        stops = [word(3) + word(3) for _ in range(rng.randint(1, 4))]
        requests.append({"stream": ids, "stops": stops, "include_stop": index % 2 == 0})
    answers = pair.ask(requests)
    for request, answer in zip(requests, answers, strict=True):
        expected = cut_at_stop(reference.decode(request["stream"]), request["stops"], request["include_stop"])
        assert ("".join(answer["pieces"]), answer["stop"]) == expected
    assert 200 < sum(answer["stop"] is not None for answer in answers) < 1800


def test_only_what_may_begin_a_stop_is_held_back(write, small_spec):
    pair = write(small_spec.encode())
    ids = [pair.reference().token_to_id(char) for char in "xababac"]
    requests = [
        {"stream": ids, "stops": ["abac", ""]},
        {"stream": ids[:5], "stops": ["abac"]},
        {"stream": ids, "stops": ["aba"], "min_tokens": 4},
    ]
    assert pair.ask(requests) == [
        {"pieces": ["x", "", "", "", "ab", "", "", ""], "stop": "abac"},
        {"pieces": ["x", "", "", "", "ab", "ab"], "stop": None},
        {"pieces": ["x", "", "", "ab", "", "", ""], "stop": "aba"},
    ]


def reference_classes(reference):
    classes = token_classes(reference)
    return {"classes": classes, "n_classes": len(set(classes))}


@pytest.mark.parametrize("pair", ["deepseek-v4.1-tiny"], indirect=True)
def test_classes_equal_the_golden_ones(pair):
    with safe_open(pair.file.parent / "expected.safetensors", "np") as golden:
        want = golden.get_tensor("engram.classes").tolist()
    assert pair.ask([{"classes": True}]) == [{"classes": want, "n_classes": 301}]


@pytest.mark.parametrize("pair", quick_and_full(["smollm2"], ["qwen3.5"]), indirect=True)
def test_classes_equal_the_reference(pair):
    assert pair.ask([{"classes": True}]) == [reference_classes(pair.reference())]


def test_classes_of_awkward_tokens_equal_the_reference(write):
    """Each text has a neighbour that one wrong step would put into its class, or out of it."""
    texts = [*" \t\n\x0b\x1c\x85\xa0\u2028\u3000\u200b\ue000\u0301\u0903\u20dd\ufffd", *"aAİiΣσςßẞæﬁ①1가ﷺ"]
    texts += ["fi", "ss", "\u1100\u1161"]
    texts += [a + b for a in texts for b in texts] + [f"a{a}{b}a" for a in texts[:14] for b in texts[:14]]
    spell = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    spellings = sorted(pre.ByteLevel.alphabet()) + [spell.pre_tokenize_str(text)[0][0] for text in texts]
    made = Tokenizer(models.BPE({token: i for i, token in enumerate(dict.fromkeys(spellings))}, []))
    made.pre_tokenizer, made.decoder = spell, decoders.ByteLevel()
    made.add_special_tokens(["<A>", "<a>", "<｜é｜>"])
    assert write(made.to_str().encode()).ask([{"classes": True}]) == [reference_classes(made)]
