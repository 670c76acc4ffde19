"""Golden acceptance lengths: the built-in table, InferenceX's files, and the rules of choosing one."""

import pytest
import yaml
from expanding import dump, fixed, row
from matrices import quick_and_full

PROBABILISTIC = {"draft-sampling": "probabilistic-block"}
KIMI = {"method": "dspark", "draft-variant": "kimi-k3-dspark"} | PROBABILISTIC


def forced(model, k, prefix="p", precision="fp8", **speculation):
    block = {"speculation": {"k": k, "acceptance": "forced"} | speculation}
    return fixed(row(spec_decoding="mtp"), model=model, precision=precision, kaon=block) | {
        "model-prefix": prefix
    }


def lengths(expander, recipe, *flags):
    return [p["kaon"]["speculation"]["acceptance-length"] for p in expander.points(recipe, *flags)]


def write_golden(expander, name, key, length):
    (expander.folder / "golden").mkdir(exist_ok=True)
    (expander.folder / "golden" / name).write_text(f"{key}:\n  thinking_on:\n    2: {length}\n")


def test_the_built_in_table(expander):
    entries = {
        "qwen": forced("Qwen/Qwen3.8-27B-FP8", 3),
        "kimi 2": forced("moonshotai/Kimi-K3", 2, **KIMI),
        "kimi 6": forced("someone/Kimi-K3-NVFP4", 6, "kimik3", **KIMI),
        "deepseek": forced("deepseek-ai/DeepSeek-V4.1-Flash", 5, method="dspark", **PROBABILISTIC),
    }
    assert lengths(expander, dump(entries)) == [2.52, 2.51, 3.75, 3.51]


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (
            forced("moonshotai/Kimi-K3", 4, **KIMI),
            "k = 4 with thinking_on: the built-in table of InferenceX's kimi",
        ),
        (forced("Qwen/Qwen3.8-27B-FP8", 3, thinking=False), "measured for thinking_off"),
        (forced("Qwen/Qwen3.8-27B", 3), "no golden acceptance length for Qwen/Qwen3.8-27B with"),
        (forced("Qwen/Qwen3.8-27B-FP8", 3, method="eagle3"), "; it has method mtp"),
        (forced("moonshotai/Kimi-K3", 2, method="dspark"), "draft-sampling probabilistic-block"),
        (forced("Qwen/Qwen3.8-27B-FP8", 3, golden="absent"), "cannot read absent"),
        (forced("Qwen/Qwen3.8-27B-FP8", 3, golden="."), ". has no golden acceptance length"),
    ],
)
def test_what_was_not_measured_is_refused(expander, recipe, cause):
    assert cause in expander.error(recipe)


# A file, and what a recipe says to reach it in the whole folder.
REAL = [
    ("qwen3.827b_fp8_mtp", "Qwen/Qwen3.8-27B-FP8", "qwen3.827b", {}),
    ("qwen3.827b_bf16_mtp", "Qwen/Qwen3.8-27B", "qwen3.827b", {}),
    ("qwen3.5_mtp", "Qwen/Qwen3.5-397B-A17B-FP8", "qwen3.5", {}),
    ("dsv4_mtp", "deepseek-ai/DeepSeek-V4-Pro", "dsv4", {}),
    ("dsv4-pro-0813-dspark", "deepseek-ai/DeepSeek-V4-Pro-0813", "dsv4", {"method": "dspark"}),
    ("glm-5.2-fp8__mtp__native__default-default", "zai-org/GLM-5.2-FP8", "glm5.2", {}),
    ("glm5.2_mtp", "zai-org/GLM-5.2-FP8", "glm5.2", {}),
    ("kimik2.5_eagle3", "moonshotai/Kimi-K2.5", "kimik2.5", {"method": "eagle3"}),
    ("kimik3_dspark", "moonshotai/Kimi-K3", "kimik3", {"method": "dspark"}),
    ("kimik3_dspark_probabilistic_*", "moonshotai/Kimi-K3", "kimik3", KIMI),
    ("kimi-k3__*", "moonshotai/Kimi-K3", "kimik3", KIMI),
    ("minimaxm3_eagle3", "nvidia/MiniMax-M3-NVFP4", "minimaxm3", {"method": "eagle3"}),
    (
        "minimaxm3_eagle3_gqa",
        "nvidia/MiniMax-M3-NVFP4",
        "minimaxm3",
        {"method": "eagle3", "draft-variant": "gqa"},
    ),
    (
        "deepseek-v4.1-*",
        "deepseek-ai/DeepSeek-V4.1-Flash",
        "dsv41flash",
        {"method": "dspark"} | PROBABILISTIC,
    ),
]


@pytest.mark.parametrize(
    ("name", "model", "prefix", "speculation"),
    quick_and_full(REAL[:4], REAL[4:]),
    ids=[case[0] for case in REAL],
)
def test_every_cell_of_inferencexs_files(expander, shared, name, model, prefix, speculation):
    folder = shared / "bench/data/golden_al"
    [path] = folder.glob(f"{name}.yaml")
    [modes] = [
        v for k, v in yaml.safe_load(path.read_text()).items() if k not in ("source_run", "collection")
    ]
    cells = [(mode, k, length) for mode, by_k in modes.items() for k, length in by_k.items()]
    recipe = dump(
        {f"{m}{k}": forced(model, k, prefix, thinking=m == "thinking_on", **speculation) for m, k, _ in cells}
    )
    for source in (path, folder):
        assert lengths(expander, recipe, "--golden", source) == [length for _, _, length in cells]


def test_the_most_specific_file_wins_and_a_tie_is_refused(expander):
    recipe = forced("org/Model", 2, golden="golden")
    ladder = [
        ("p_mtp", "a"),
        ("p_fp8_mtp", "b"),
        ("x_mtp", "model"),
        ("y__mtp__native__default-default", "model"),
    ]
    write_golden(expander, "notes.yaml", "[", 0)
    for rank, (name, key) in enumerate(ladder):
        write_golden(expander, f"{name}.yaml", key, 2 + rank / 4)
        assert lengths(expander, recipe) == [2 + rank / 4]
    write_golden(expander, "z__mtp__native__default-default.yml", "model", 3)
    assert "match equally well" in expander.error(recipe)


def test_a_file_of_any_name_is_read_when_the_path_names_it(expander):
    write_golden(expander, "mine.yaml", "model", 2.5)
    assert lengths(expander, forced("org/Model", 2, golden="golden/mine.yaml")) == [2.5]
    assert "no golden" in expander.error(forced("org/Other", 2, "mine", golden="golden/mine.yaml"))


@pytest.mark.parametrize("length", [0.9, 3.01, "'2.5'"])
def test_an_impossible_length_is_refused_at_its_line(expander, length):
    write_golden(expander, "p_mtp.yaml", "model", length)
    assert "p_mtp.yaml:3: the acceptance length for k = 2" in expander.error(
        forced("model", 2, golden="golden")
    )
