"""Chats with the trained model: each turn computes little but what is new, and answers as if cold."""

import os

import cache_checks
import pytest
import time_prefix_cache
import trained_checks as checks
from cache_checks import HOST_TIER, POOL_OF_FOUR, cached_tokens
from caching import CPU, answers_of, mtp
from matrices import quick_and_full
from scripted import CHAT
from serving import serve

NOTE = "The value of the first item is read from the file and returned to the caller."
TURNS = [
    f"The code word is amber-42. {NOTE}",
    "Count from 7 to 30.",
    f"Repeat this:\n{NOTE}",
    NOTE * 3,
    "Count from 3 to 9.",
    "Hi",
    f"Repeat this:\n{NOTE} {NOTE}",
    "Count from 20 to 26.",
    NOTE,
    "What is the code word?",
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def trained(shared):
    return shared / "models/golden/qwen3.5-tiny"


@pytest.fixture(scope="module")
def templates(shared, trained):
    return {"keeps": trained / "chat_template.jinja", "drops": shared / "models/configs/Qwen3.5-0.8B.jinja"}


def user(text):
    return {"role": "user", "content": text}


def say(server, messages, **fields):
    settings = {"enable_thinking": True, "max_tokens": 200, "logprobs": True, "top_logprobs": 2}
    return server.ask(CHAT, messages=messages, **checks.GREEDY | settings | fields)


def all_tokens(reply):
    return reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]


def n_unchanged(earlier, reply):
    return len(os.path.commonprefix([all_tokens(earlier), reply["prompt_token_ids"]]))


def assert_as_cold(server, messages, reply, **fields):
    cold = say(server, messages, cache_salt=f"cold {len(messages)}", **fields)
    assert cached_tokens(cold) == 0 and answers_of(cold) == answers_of(reply)


@pytest.mark.parametrize(
    ("template", "k"),
    quick_and_full([("keeps", 3), ("drops", 0)], [("keeps", 0), ("drops", 3)]),
)
def test_each_of_ten_turns_computes_what_is_new_or_rewritten(build_dir, trained, templates, template, k):
    messages, replies, rewritten = [], [], []
    with serve(
        build_dir, trained, *CPU, "--chat-template", templates[template], *(mtp(k) if k else ())
    ) as server:
        for text in TURNS:
            replies.append(reply := say(server, messages := [*messages, user(text)]))
            if len(replies) > 1:
                unchanged = n_unchanged(replies[-2], reply)
                assert unchanged - 64 <= cached_tokens(reply) <= unchanged, text
                rewritten.append(len(all_tokens(replies[-2])) - unchanged)
            messages.append(reply["choices"][0]["message"])
        assert_as_cold(server, messages[:-1], reply)
    assert messages[-1]["content"].endswith("The code word is amber-42.")
    assert all(rewritten) if template == "drops" else not any(rewritten)


@pytest.mark.full
@pytest.mark.parametrize("k", [3, 0])
def test_a_new_question_resumes_just_before_the_dropped_reasoning(build_dir, trained, templates, k):
    call = {"name": "get_weather", "arguments": '{"city": "Lisbon"}'}
    history = [
        user(f"{NOTE * 2}\nCall get_weather with city=[[Lisbon]]"),
        {
            "role": "assistant",
            "reasoning_content": NOTE * 4,
            "tool_calls": [{"id": "1", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "1", "content": NOTE * 4},
        {"role": "assistant", "reasoning_content": NOTE, "content": "It is sunny."},
        user("Count from 1 to 3."),
    ]
    with serve(
        build_dir, trained, *CPU, "--chat-template", templates["drops"], *(mtp(k) if k else ())
    ) as server:
        asked, answered, again = (say(server, history[:n], tools=TOOLS, max_tokens=8) for n in (1, 3, 5))
        assert_as_cold(server, history, again, tools=TOOLS, max_tokens=8)
    first_changed = n_unchanged(answered, again)
    assert first_changed < len(asked["prompt_token_ids"]) < len(answered["prompt_token_ids"]) - 128
    assert first_changed - 8 <= cached_tokens(again) <= first_changed


@pytest.mark.full
def test_a_second_chat_resumes_at_the_end_of_the_system_prompt(build_dir, trained):
    system = {"role": "system", "content": NOTE * 5}
    with serve(build_dir, trained, *CPU, *mtp(3)) as server:
        first = say(server, [system, user("Repeat this:\n" + NOTE * 4)], max_tokens=4)
        second = say(server, messages := [system, user("Count from 1 to 3.")], max_tokens=8)
        assert_as_cold(server, messages, second, max_tokens=8)
    assert 64 < n_unchanged(first, second) - 8 <= cached_tokens(second)


@pytest.mark.full
def test_32_conversations_in_a_pool_of_four_recall_their_own_words(build_dir, trained):
    with serve(build_dir, trained, *CPU, *mtp(3), *POOL_OF_FOUR, *HOST_TIER) as server:
        print(cache_checks.check_code_words(server))


@pytest.mark.full
def test_the_timing_tool_reports_each_source_and_notices_a_miss(build_dir, trained, capsys):
    sizes = "--context", 300, "--new-tokens", 40, "--repeats", 2, "--host-gib", 0.25
    words = [str(word) for word in (trained, "--kaon", build_dir / "kaon", *sizes, "--", *CPU)]
    time_prefix_cache.main(words)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[4] == "0 |") for row in rows] == [
        ("| cold", True),
        ("| device", False),
        ("| host", False),
    ]
    with pytest.raises(checks.CheckFailed, match="host: 0 tokens were cached"):
        time_prefix_cache.main([*words, "--kv-offloading-size", "0"])
