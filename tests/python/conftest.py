"""Fixtures that all Python tests share."""

import gc
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch and the clients import millions of lasting objects, which the collector would scan many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("KAON_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def gpu():
    """The device of the gpu_*.py tests. KAON_DEVICE=cpu tries the tests themselves without one."""
    return os.environ.get("KAON_DEVICE", "cuda")


@pytest.fixture(scope="session")
def shared():
    """The reference material beside the checkout: real configs, templates and golden checkpoints."""
    folder = Path(os.environ.get("KAON_SHARED", ROOT.parent / "shared"))
    if not (folder / "models").is_dir():
        pytest.skip(f"the reference material is not at {folder}")
    return folder


@pytest.fixture(scope="session")
def cmake_cache(build_dir):
    return dict(re.findall(r"^(\w+):\w+=(.*)", (build_dir / "CMakeCache.txt").read_text(), re.MULTILINE))


@pytest.fixture(scope="session")
def trained_folder(shared):
    """A small hybrid model that really thinks, calls tools and recalls."""
    return shared / "models/golden/qwen3.5-tiny"


@pytest.fixture(scope="session")
def serve_trained(build_dir, trained_folder):
    """`with serve_trained(n_drafts=3) as server:` serves that model as "m". Later flags win."""
    from serving import serve

    def start(*flags, n_drafts=0):
        usual = ["--device", "cpu", "--threads", 1, "--served-model-name", "m", "--max-num-seqs", 4]
        usual += ["--max-model-len", 4096, "--kv-cache-tokens", 8192]
        usual += ["--method", "mtp", "--num-speculative-tokens", n_drafts] if n_drafts else []
        return serve(build_dir, trained_folder, *usual, *flags)

    return start


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real weights that tests use."""
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"SmolLM2 could not be downloaded: {error}")


@pytest.fixture
def gate(tmp_path):
    """Until this file is removed, the scripted runner ends only as many steps as the file has bytes."""
    path = tmp_path / "gate"
    path.touch()
    return path


@pytest.fixture
def expander(build_dir, tmp_path):
    """Runs `kaon recipe expand` in an empty folder."""
    from expanding import Expander

    return Expander(build_dir, tmp_path)


@pytest.fixture
def plan(build_dir, shared, tmp_path):
    """Runs `kaon plan` on a real config."""
    from planning import Planner

    return Planner(build_dir, shared / "models/configs", tmp_path)


@pytest.fixture
def sweep(build_dir, trained_folder, tmp_path):
    """Runs `kaon bench sweep` in an empty folder, on the trained model."""
    from sweeping import Sweep

    runner = Sweep(build_dir, tmp_path, trained_folder)
    yield runner
    runner.close()


@pytest.fixture
def checker(build_dir, tmp_path):
    """Runs `kaon recipe check` in an empty folder, with an empty model cache."""
    from checking import Checker

    return Checker(build_dir, tmp_path)


@pytest.fixture(scope="session")
def fourfold(tmp_path_factory):
    """The folder of a tiny model that 2 and 4 ranks divide."""
    from ranking import write_fourfold

    return write_fourfold(tmp_path_factory.mktemp("fourfold"))
