"""Long prompts and requests that barely fit. test_server_connections.py has hang-ups, queues and failures."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import requests
import scripted
import serving
from scripted import CHAT, COMPLETIONS, connect, raw_post, read_until, say
from serving import PATIENCE_SECONDS


def test_a_long_prefill_does_not_block_everyone(build_dir, gate):
    """The long prompt takes some 200 steps, and the gate lets 100 end."""
    flowing_request = {"messages": say("x"), "stream": True, "ignore_eos": True}
    with (
        scripted.serve(build_dir, max_model_len=1 << 17, max_num_seqs=4, gate=str(gate)) as server,
        ExitStack() as stack,
    ):
        flowing = stack.enter_context(connect(server, raw_post(CHAT, flowing_request)))
        server.wait_for_open_requests(1)
        stack.enter_context(connect(server, raw_post(COMPLETIONS, {"prompt": [1] * 100000, "max_tokens": 1})))
        server.wait_for_open_requests(2)
        os.truncate(gate, 10)
        server.wait_for_metric("num_requests_running", 2)
        short = stack.enter_context(connect(server, raw_post(CHAT, {"messages": say("Hi")})))
        server.wait_for_open_requests(3)
        os.truncate(gate, 100)
        assert b'"content":"Hi"' in read_until(short, b"total_tokens")
        read_until(flowing, b"data:", count=100)
        assert server.metrics()["num_requests_running"] == 2, "the long prompt is not done yet"
        stack.close()
        gate.unlink()


def test_a_request_that_cannot_fit_is_not_retried_for_ever(build_dir, trained_folder):
    pool = 256
    flags = ["--device", "cpu", "--threads", 1, "--kv-cache-tokens", pool, "--max-num-seqs", 4]
    flags += ["--method", "mtp", "--num-speculative-tokens", 3]
    with serving.serve(build_dir, trained_folder, *flags) as server:
        limit = server.get("/v1/models").json()["data"][0]["max_model_len"]

        def outcome(length):
            body = {"prompt": [length] * (length - 12), "max_tokens": 12, "ignore_eos": True}
            with requests.Session() as session:
                session.trust_env = False
                reply = session.post(server.url + COMPLETIONS, json=body, timeout=PATIENCE_SECONDS).json()
            return reply["usage"]["total_tokens"] if "usage" in reply else reply["error"]["code"]

        lengths = range(pool * 95 // 100, pool * 101 // 100 + 2)
        with ThreadPoolExecutor(4) as threads:
            outcomes = list(threads.map(outcome, lengths))
    assert lengths[0] < limit <= pool
    assert outcomes == [length if length <= limit else "context_length_exceeded" for length in lengths]


def test_a_prompt_above_the_step_budget_is_chunked(build_dir):
    with scripted.serve(build_dir) as server:
        reply = server.ask(COMPLETIONS, prompt="[[far]]" + "." * 4000)
        assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"] > 4000) == ("far", True)
