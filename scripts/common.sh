# What every script needs: messages, Debian packages and the build. Source it.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# Programs started from here must not take this make's variables for their own.
unset MAKEFLAGS MFLAGS MAKELEVEL

BUILD=${BUILD:-build}
# COMMAND=PACKAGE is wanted when the command is missing; A,B when neither package is installed.
# shellcheck disable=SC2034
BUILD_NEEDS=(cc=gcc "c++=g++" cmake=cmake ninja=ninja-build libc6-dev ca-certificates libevent-dev libjansson-dev
    libmd-dev libpcre2-dev libsodium-dev libutf8proc-dev libyaml-dev "libcurl4-openssl-dev,libcurl4-gnutls-dev")

say() { printf 'kaon: %s\n' "$*" >&2; }

stop() {
    say "$@"
    exit 1
}

has_command() { command -v "$1" >/dev/null; }

as_root() {
    if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}

# What a person would type before a command that needs root.
root_prefix() { [[ $(id -u) == 0 ]] || printf 'sudo '; }

is_met() {
    if [[ $1 == *=* ]]; then
        has_command "${1%=*}"
    else
        # shellcheck disable=SC2086 # the alternatives become words
        grep -qx installed <<<"$(dpkg-query -W -f '${db:Status-Status}\n' ${1//,/ } 2>/dev/null)"
    fi
}

# Prints the packages for the needs that are not met.
missing_packages() {
    local need packages=()
    for need; do
        is_met "$need" || { need=${need#*=} && packages+=("${need%%,*}"); }
    done
    echo "${packages[*]}"
}

# One broken source makes an update fail, though the others may have all that is wanted.
update_lists() { as_root apt-get update -qq || say "apt-get update failed; going on with the lists at hand"; }

apt_install() { as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"; }

install_missing() {
    local packages
    if ! has_command apt-get; then
        say "this is not Debian or Ubuntu, so nothing is installed; docs/install.md lists what is needed"
        return
    fi
    read -ra packages <<<"$(missing_packages "$@")"
    ((${#packages[@]})) || return 0
    say "installing ${packages[*]}"
    update_lists
    apt_install "${packages[@]}" ||
        stop "could not install them; as root, run: apt-get update && apt-get install ${packages[*]}"
}

# shellcheck source=scripts/cuda.sh
source scripts/cuda.sh

# configure may-install|never-install [CMAKE_OPTION...]
configure() {
    [[ $(uname -sm) == "Linux x86_64" ]] || stop "Kaon runs on Linux on x86-64, and this is $(uname -sm)"
    choose_nvcc "$1"
    shift
    local cuda=(-DKAON_CUDA=OFF) extra before
    if [[ $nvcc ]]; then
        cuda=(-DKAON_CUDA=ON "-DCMAKE_CUDA_COMPILER=$nvcc")
        before=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$BUILD/CMakeCache.txt" 2>/dev/null || true)
        # On a change of compiler CMake drops its cache, and with it the options given here.
        [[ -z $before || $before == "$nvcc" ]] || rm -rf "$BUILD/CMakeCache.txt" "$BUILD"/CMakeFiles/[0-9]*
    fi
    read -ra extra <<<"${CMAKE_ARGS:-}"
    CMAKE_GENERATOR=Ninja cmake -S . -B "$BUILD" --log-level=WARNING "${cuda[@]}" "$@" "${extra[@]}" >&2
}

# compile [CMAKE_BUILD_OPTION...]
compile() { cmake --build "$BUILD" --parallel "$(nproc)" "$@" >&2; }
