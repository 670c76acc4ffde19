"""Real Codex, with the settings of docs/agents.md, against the scripted server."""

import harness
import pytest
from harness import LONG_THOUGHT, reply

CONFIG = """\
model = "{model}"
model_provider = "kaon"
model_context_window = {context}
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.kaon]
name = "kaon"
base_url = "{url}/v1"
env_key = "KAON_API_KEY"
wire_api = "responses"
stream_max_retries = 0
"""


def run_codex(session, task, model=harness.MODEL):
    (session.home / ".codex").mkdir()
    config = CONFIG.format(model=model, context=harness.CONTEXT_TOKENS, url=session.url)
    (session.home / ".codex/config.toml").write_text(config)
    codex = harness.program("codex_cli_bin/bin/codex")
    command = [codex, "exec", "--skip-git-repo-check", "-s", "workspace-write", task]
    return session.run(command, KAON_API_KEY="dummy")


def last_response(exchange):
    return exchange.events[-1]["response"]


def test_codex_writes_a_file_and_reuses_its_prompt(build_dir, shared, tmp_path):
    with harness.session(build_dir, shared, tmp_path) as session:
        go_on = session.plant("next.txt", reply("It is there.", "I wrote out.txt."))
        write = ("exec_command", {"cmd": f"printf 'hi 𠮷\\n' > out.txt && {go_on}", "yield_time_ms": 30000})
        first_reply = reply(LONG_THOUGHT, "Writing it.", write)
        assert run_codex(session, f"Write hi to out.txt. {first_reply}").strip() == "I wrote out.txt."
        assert (session.project / "out.txt").read_text() == "hi 𠮷\n"

        first, second = session.prompts
        assert second[: len(first)] == first
        assert session.decode(second[len(first) :]).startswith(first_reply[2:-2] + "<|im_end|>")
        usages = [last_response(exchange)["usage"] for exchange in session.exchanges]
        assert [usage["input_tokens"] for usage in usages] == [len(first), len(second)]
        assert usages[0]["input_tokens_details"]["cached_tokens"] == 0
        assert usages[1]["input_tokens_details"]["cached_tokens"] >= len(first)


def test_codex_takes_a_namespaced_call(build_dir, shared, tmp_path):
    call = ("multi_agent_v1.close_agent", {"target": "nobody"})
    rules = [["<tool_response>", reply("So.", "Done.")[2:-2]]]
    with harness.session(build_dir, shared, tmp_path, rules=rules) as session:
        assert run_codex(session, reply("Hm.", "", call)).strip() == "Done."
        *_, made, result = session.exchanges[1].request["input"]
        assert (made["namespace"], made["name"]) == ("multi_agent_v1", "close_agent")
        assert "nobody" in result["output"], "the tool itself answers, and not Codex's router"


def test_codex_does_not_run_a_call_that_is_cut_off(build_dir, shared, tmp_path):
    """The context ends after the command, inside a later argument."""
    call = ("exec_command", {"cmd": "touch ran.txt", "justification": "7" * 16384})
    rules = [["Go.", reply("Hm.", "", call)[2:-2]]]
    with harness.session(build_dir, shared, tmp_path, rules=rules, max_model_len=16384) as session:
        with pytest.raises(AssertionError, match="reason: max_output_tokens"):
            run_codex(session, "Go.")
        (exchange,) = session.exchanges
        assert "touch ran.txt" in last_response(exchange)["output"][-1]["arguments"]
        done = [event["item"] for event in exchange.events if event["type"] == "response.output_item.done"]
        assert [item["type"] for item in done] == ["reasoning"]
        assert not (session.project / "ran.txt").exists()


def test_codex_applies_a_patch_through_its_custom_tool(build_dir, shared, tmp_path):
    """It offers that tool only to models of its own catalogue."""
    call = ("apply_patch", {"input": '*** Begin Patch\n*** Add File: out.txt\n+say "hi"\n*** End Patch'})
    rules = [["<tool_response>", reply("So.", "Done.")[2:-2]]]
    with harness.session(build_dir, shared, tmp_path, rules=rules, names=["gpt-5.5"]) as session:
        assert run_codex(session, reply("Hm.", "", call), model="gpt-5.5").strip() == "Done."
        assert (session.project / "out.txt").read_text() == 'say "hi"\n'
        first, second = session.prompts
        assert second[: len(first)] == first
