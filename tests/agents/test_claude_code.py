"""Real Claude Code, with the settings of docs/agents.md."""

import json
import struct
import zlib

import harness
from harness import LONG_THOUGHT, reply

TASK = "Write hi to out.txt"
WRITING = reply(LONG_THOUGHT, "On it.", ("Bash", {"command": "echo 'hi 🦩' > out.txt; echo written-$?"}))
ENDING = reply("That worked.", "All done.")


def rules(*pairs):
    return [(cue, script.removeprefix("[[").removesuffix("]]")) for cue, script in pairs]


def run_claude(session, *flags, **variables):
    settings = {
        "ANTHROPIC_BASE_URL": session.url,
        "ANTHROPIC_API_KEY": "secret",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(harness.CONTEXT_TOKENS),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    claude = harness.program("claude_agent_sdk/_bundled/claude")
    command = [
        claude,
        "-p",
        TASK,
        "--model",
        harness.MODEL,
        "--permission-mode",
        "acceptEdits",
        "--allowedTools",
        "Bash",
    ]
    return session.run([*command, *flags], **settings | variables).strip()


def assert_each_turn_reuses_the_last(session, n_turns):
    assert [exchange.status for exchange in session.exchanges] == [200] * n_turns
    prompts = session.prompts
    for earlier, later, exchange in zip(prompts[:-1], prompts[1:], session.exchanges[1:], strict=True):
        assert later[: len(earlier)] == earlier
        usage = exchange.events[0]["message"]["usage"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(later)
        assert usage["cache_read_input_tokens"] >= len(earlier)


def test_it_writes_a_file_and_reuses_its_prompt(build_dir, shared, tmp_path):
    script = rules(("written-0", ENDING), (TASK, WRITING))
    with harness.session(build_dir, shared, tmp_path, rules=script, api_keys=["secret"]) as session:
        assert run_claude(session, "--bare") == "All done."
        assert (session.project / "out.txt").read_text(encoding="utf-8") == "hi 🦩\n"
        assert_each_turn_reuses_the_last(session, 2)
        assert WRITING.removeprefix("[[").removesuffix("]]") in session.decode(session.prompts[1])


def test_a_tool_loaded_in_mid_run_keeps_the_prefix(build_dir, shared, tmp_path):
    searching = reply(LONG_THOUGHT, "", ("ToolSearch", {"query": "select:NotebookEdit"}))
    script = rules(("written-0", ENDING), (TASK, searching), ("NotebookEdit", WRITING))
    with harness.session(build_dir, shared, tmp_path, rules=script) as session:
        assert run_claude(session) == "All done."
        assert (session.project / "out.txt").exists()
        assert_each_turn_reuses_the_last(session, 3)
        (loaded,) = [tool for tool in session.exchanges[1].request["tools"] if tool["name"] == "NotebookEdit"]
        assert loaded["defer_loading"]
        assert ["notebook_path" in session.decode(prompt) for prompt in session.prompts] == [
            False,
            True,
            True,
        ]


def test_an_image_that_it_reads_does_not_end_the_conversation(build_dir, shared, tmp_path):
    picture = tmp_path / "project/dot.png"
    reading = reply(LONG_THOUGHT, "", ("Read", {"file_path": picture}))
    with harness.session(
        build_dir, shared, tmp_path, rules=rules((TASK, reading), ("Not shown: an image", ENDING))
    ) as session:
        picture.write_bytes(one_pixel())
        assert run_claude(session, "--bare") == "All done."
        assert '"type": "image"' in json.dumps(session.exchanges[1].request)
        assert_each_turn_reuses_the_last(session, 2)


def one_pixel():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(b"\0\0"))
        + chunk(b"IEND", b"")
    )


def test_an_overflow_makes_it_compact_and_go_on(build_dir, shared, tmp_path):
    """It is told of a far larger context than the server has, so only the server's words can warn it."""

    def flood(number, n_words=1500):
        return reply(
            "More.",
            "",
            ("Bash", {"command": f"yes word | head -n {n_words} | xargs; echo flood-$((0+{number}))"}),
        )

    script = rules(
        ("<summary>", reply("Briefly.", "<summary>Words were printed.</summary>")),
        ("written-0", ENDING),
        ("flood-1", flood(2)),
        ("flood-2", flood(3, 3000)),
        ("flood-3", WRITING),
        (TASK, flood(1)),
    )
    with harness.session(build_dir, shared, tmp_path, rules=script, max_model_len=6600) as session:
        assert run_claude(session, "--bare") == "All done."
        assert (session.project / "out.txt").exists()
        refusals = [exchange.reply for exchange in session.exchanges if exchange.status != 200]
        assert refusals and all(b"prompt is too long" in refusal for refusal in refusals)
        assert "Words were printed." in session.decode(session.prompts[-1])
