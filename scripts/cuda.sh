# Finds a CUDA compiler, and gets one when a Hopper card would otherwise sit idle. common.sh sources it.
# shellcheck shell=bash

# The assembler of CUDA 12.9 crashes on our kernels, and older versions lack cuBLASLt's block scaling.
OLDEST_MAJOR=13
# The tests point this at a made-up /etc, /sys and /usr/local.
SYSTEM_ROOT=${KAON_SYSTEM_ROOT:-}

has_hopper() {
    local capabilities device
    # A working driver has the last word: a container sees the PCI ids of cards that it may not use.
    if capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null); then
        grep -qx '9\.0' <<<"$capabilities"
        return
    fi
    for device in "$SYSTEM_ROOT"/sys/bus/pci/devices/*; do
        # NVIDIA's ids from 2300 to 237f are the GH100 chip's.
        [[ $(cat "$device/vendor" "$device/device" 2>/dev/null) == 0x10de?0x23[0-7]? ]] && return
    done
    return 1
}

# The newest major version of CUDA that the driver runs; nothing without a driver.
driver_major() { nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\)\..*/\1/p' || true; }

# is_usable NVCC [NEWEST_MAJOR]
is_usable() {
    [[ $("$1" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]] || return
    local major=${BASH_REMATCH[1]} minor=${BASH_REMATCH[2]}
    if ((major < OLDEST_MAJOR)); then
        say "$1 is CUDA $major.$minor, and Kaon needs $OLDEST_MAJOR.0 or later"
    elif ((major > ${2:-$major})); then
        say "$1 is CUDA $major.$minor, and the driver runs only CUDA $2"
    elif ! "$1" -E -x c++ -include cublasLt.h /dev/null &>/dev/null; then
        say "$1 cannot compile with cublasLt.h"
    else
        return 0
    fi
    return 1
}

# find_nvcc [NEWEST_MAJOR]: sets $nvcc.
find_nvcc() {
    local seen=" " real
    for nvcc in "${CUDACXX:-}" "${CUDA_HOME:+$CUDA_HOME/bin/nvcc}" "$(command -v nvcc)" \
        "$SYSTEM_ROOT"/usr/local/cuda{,-*}/bin/nvcc; do
        real=$(realpath -qe -- "$nvcc") || continue
        [[ $seen == *" $real "* ]] && continue
        seen+="$real "
        is_usable "$nvcc" "${1:-}" && return
    done
    nvcc=
    return 1
}

# Prints the address of the package that adds NVIDIA's repository, if that has our toolkit for this system.
keyring_url() {
    local system
    # shellcheck disable=SC1091
    system=$(source "$SYSTEM_ROOT/etc/os-release" && echo "${ID:-}${VERSION_ID:-}") || return 0
    case $system in debian12 | ubuntu22.04 | ubuntu24.04)
        echo "https://developer.download.nvidia.com/compute/cuda/repos/${system/./}/x86_64/cuda-keyring_1.1-1_all.deb"
        ;;
    esac
}

add_repository() {
    local folder status=0
    install_missing curl=curl
    folder=$(mktemp -d)
    curl -fsSL --connect-timeout 20 -o "$folder/cuda-keyring.deb" "$1" &&
        as_root dpkg -i "$folder/cuda-keyring.deb" && update_lists || status=$?
    rm -rf "$folder"
    return $status
}

# get_toolkit may-install|never-install REASON [NEWEST_MAJOR]: sets $nvcc, or stops with the commands to run.
get_toolkit() {
    local release=$OLDEST_MAJOR-0 url sudo
    ((${3:-$OLDEST_MAJOR} >= OLDEST_MAJOR)) ||
        stop "the NVIDIA driver runs only CUDA $3, and Kaon needs $OLDEST_MAJOR; update it, or add CUDA=off for the CPU alone"
    local packages=({cuda-compiler,cuda-cudart-dev,cuda-cupti-dev,libcublas-dev}-"$release")
    url=$(keyring_url)
    if [[ $1 == may-install && $url ]]; then
        say "$2, so installing CUDA ${release/-/.} from NVIDIA's packages"
        update_lists
        # A second entry for a repository that is there already would break apt.
        { apt-cache show "${packages[0]}" &>/dev/null || add_repository "$url"; } &&
            apt_install "${packages[@]}" && find_nvcc "${3:-}" && return
    fi
    say "$2, but there is no usable CUDA toolkit. To install it:"
    sudo=$(root_prefix)
    if [[ $url ]]; then
        printf '    %s\n' "curl -fLO $url" "${sudo}dpkg -i ${url##*/}" "${sudo}apt-get update" \
            "${sudo}apt-get install ${packages[*]}" >&2
    else
        echo "    get CUDA ${release/-/.} for this system from https://developer.nvidia.com/cuda-downloads" >&2
    fi
    stop "then run make again, or add CUDA=off to build for the CPU alone"
}

# choose_nvcc may-install|never-install: sets $nvcc, to nothing for a build without CUDA.
choose_nvcc() {
    local wish=${CUDA:-auto} newest
    nvcc=
    [[ $wish =~ ^(auto|on|off)$ ]] || stop "CUDA must be auto, on or off, not $wish"
    if [[ $wish == off ]]; then
        say "building for the CPU alone, as CUDA=off asks"
    elif has_hopper; then
        newest=$(driver_major)
        [[ $newest ]] || say "warning: the Hopper GPU has no working driver; until it has, Kaon runs on the CPU"
        find_nvcc "$newest" || get_toolkit "$1" "this machine has a Hopper GPU" "$newest"
    elif [[ $wish == on ]]; then
        find_nvcc || get_toolkit "$1" "CUDA=on asks for the CUDA back end"
    else
        find_nvcc || say "found no Hopper GPU and no usable CUDA toolkit, so building for the CPU alone"
    fi
}
