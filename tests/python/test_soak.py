"""A short run of tools/soak.py. KAON_SOAK_REQUESTS makes it longer."""

import os
import re
import subprocess
import sys

import pytest
from caching import SLIM, write_slim
from conftest import ROOT
from drafting import rig_drafter
from scripted import TEMPLATE


@pytest.mark.full
def test_mixed_traffic_gets_right_answers_and_leaks_nothing(build_dir, tmp_path):
    rig_drafter(tmp_path, SLIM, write_slim(tmp_path))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    command = [sys.executable, ROOT / "tools/soak.py", build_dir / "kaon", tmp_path]
    command += "--requests", os.environ.get("KAON_SOAK_REQUESTS", "800"), "--host-gib", "0.008"
    # A sanitizer holds freed memory back, which would look like growth.
    unheld = {"ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=0"}
    subprocess.run([*command, "--flags=--device cpu --threads 1"], check=True, env=os.environ | unheld)


def soak_inexactly(build_dir, trained_folder, *limits):
    """An FP8 cache, which the solo server lacks, stands in for a GPU's roundings."""
    command = [sys.executable, ROOT / "tools/soak.py", build_dir / "kaon", trained_folder]
    command += "--requests", "100", "--cases", "40", "--may-grow", "1000", *limits
    flags = "--flags=--device cpu --threads 1", "--drafts=--kv-cache-dtype fp8"
    return subprocess.run([*command, *flags], capture_output=True, text=True)


@pytest.mark.full
def test_an_inexact_soak_judges_the_scores_first(build_dir, trained_folder):
    done = soak_inexactly(build_dir, trained_folder, "--may-differ", "0.001", "--may-move", "0.001")
    assert done.returncode == 1 and "too far: Move(" in done.stderr
    equal, other = map(float, re.findall(r"answers moved by ([\d.]+)", done.stderr))
    assert 0.001 < equal < 1 and 0.001 < other < 1


@pytest.mark.full
def test_an_inexact_soak_limits_the_share_of_other_answers(build_dir, trained_folder):
    limits = "--may-differ", "0.001", "--may-move", "1"
    done = soak_inexactly(build_dir, trained_folder, *limits, "--step-rows", "704")
    assert done.returncode == 1 and "of the answers differ, and the limit is 0.1%" in done.stderr
