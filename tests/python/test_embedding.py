"""libkaon as an embedder gets it: installed, linked into examples/embed.c, and run on the trained model."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "embed.c"
HELLO = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})


def run(*command, check=True):
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=check)


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", build_dir, "--component", "library", "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def embed(prefix, cmake_cache):
    sanitizers = cmake_cache["KAON_SANITIZE"]
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lkaon", "-fopenmp", "-lm"]
    flags += [f"-fsanitize={sanitizers}"] if sanitizers else []
    run("cc", "-std=c17", "-Wall", "-Wextra", "-pedantic", "-Werror", EXAMPLE, *flags, "-o", prefix / "embed")
    return prefix / "embed"


@pytest.fixture(scope="module")
def trained(shared):
    return shared / "models" / "golden" / "qwen3.5-tiny"


def test_only_public_names_are_global(prefix):
    lines = run("nm", "--defined-only", "--extern-only", prefix / "lib" / "libkaon.a").stdout.splitlines()
    names = [line.split()[2] for line in lines if len(line.split()) == 3]
    assert "kaon_open" in names
    assert [name for name in names if not name.startswith("kaon_")] == []


@pytest.mark.parametrize("index", [0, 1])
def test_the_example_gives_the_reference_answer(embed, trained, index):
    case = json.loads((trained / "expected.json").read_text(encoding="utf-8"))[index]
    kwargs = {key: case[key] for key in ["enable_thinking"] if key in case}
    chat = json.dumps({"messages": case["messages"], "chat_template_kwargs": kwargs})
    assert run(embed, trained, chat).stdout == case["text"].removesuffix("<|im_end|>") + "\n"


def test_a_bad_chat_is_named(embed, trained):
    result = run(embed, trained, '{"messages": 7}', check=False)
    assert result.returncode == 1
    assert "messages" in result.stderr


def test_a_missing_tokenizer_names_the_option(embed, trained, tmp_path):
    shutil.copy(trained / "config.json", tmp_path)
    result = run(embed, tmp_path, HELLO, check=False)
    assert result.returncode == 1
    assert "--tokenizer" in result.stderr
