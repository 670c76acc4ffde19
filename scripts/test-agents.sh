#!/usr/bin/env bash
# Runs real coding agents against the scripted server. They run the commands that they are given and would call
# home, so tests, server and agents share a network namespace that has only loopback. Arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

AGENTS_VENV=${AGENTS_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/kaon/agents}

# Only the programs inside these packages are run, so their Python dependencies are left out.
install_agents() {
    local VENV=$AGENTS_VENV pins=(--no-deps -r tests/agents/requirements.txt)
    "$VENV/bin/python" -c 'import pip' 2>/dev/null || create_venv
    pip_install --quiet --no-index "${pins[@]}" 2>/dev/null && return
    say "installing the agents into $VENV"
    pip_install "${pins[@]}"
}

# Without the right to make a network namespace, a user namespace grants it. The user keeps their id there:
# pytest and Codex name folders in /tmp after it, and must own them.
choose_isolation() {
    local why
    isolate=(unshare --net)
    "${isolate[@]}" "$ip" link set lo up 2>/dev/null && return
    isolate=(unshare --user --map-current-user --keep-caps --net)
    why=$("${isolate[@]}" "$ip" link set lo up 2>&1) ||
        stop "cannot make a network namespace ($why), and the agents are never run with a network;" \
            "run this as root, or allow unprivileged user namespaces"
}

PATH=$PATH:/usr/sbin:/sbin
install_missing "${BUILD_NEEDS[@]}" libcmocka-dev unshare=util-linux ip=iproute2
ip=$(command -v ip) || stop "the ip command of iproute2 is needed"
choose_isolation
prepare_venv
install_agents
configure may-install -DKAON_TESTS=ON
compile --target drive_scripted_server

# shellcheck disable=SC2016 # the inner shell expands them
KAON_BUILD=$BUILD KAON_AGENTS=$AGENTS_VENV "${isolate[@]}" sh -c '"$0" link set lo up && exec "$@"' "$ip" \
    setpriv --inh-caps=-all --ambient-caps=-all \
    "$VENV/bin/python" -m pytest -rfEs "--junitxml=$BUILD/agents.xml" -c tests/agents/pytest.ini tests/agents "$@"
[[ -z ${NO_SKIPS:-} ]] || ! grep -q '<skipped' "$BUILD/agents.xml" ||
    stop "tests were skipped, and NO_SKIPS forbids that"
