#!/usr/bin/env bash
# lint.sh check: runs every linter, and fails if any complains. lint.sh format: rewrites files in place.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

# The code is kept clean for version 14; other versions format and warn a little differently.
llvm_tool() { command -v "$1-14" || echo "$1"; }

c_and_cuda_files() { find examples include src tests -regex '.*\.\(c\|h\|cu\|cuh\)' -print0; }

run_clang_format() { c_and_cuda_files | xargs -0 "$(llvm_tool clang-format)" "$@"; }

run_clang_tidy() {
    find examples src tests -name '*.c' -print0 |
        xargs -0 -n 1 -P "$(nproc)" "$(llvm_tool clang-tidy)" --quiet -p "$BUILD" --extra-arg=-fno-caret-diagnostics
}

check_shared_loads() { compile --target kaon && "$VENV/bin/python" tools/check_shared_loads.py "$BUILD/kaon"; }

failed=()
check() {
    say "$1"
    "${@:2}" || failed+=("$1")
}

if [[ ${1:-} == format ]]; then
    install_missing "$(llvm_tool clang-format)=clang-format"
    prepare_venv
    run_clang_format -i
    "$VENV/bin/ruff" check --select I --fix .
    "$VENV/bin/ruff" format .
    exit
fi

install_missing "${BUILD_NEEDS[@]}" libcmocka-dev shellcheck=shellcheck libomp-dev,libomp-14-dev \
    "$(llvm_tool clang-format)=clang-format" "$(llvm_tool clang-tidy)=clang-tidy"
prepare_venv
configure may-install -DKAON_TESTS=ON
check clang-format run_clang_format --dry-run --Werror
check "ruff check" "$VENV/bin/ruff" check .
check "ruff format" "$VENV/bin/ruff" format --check .
check shellcheck shellcheck --external-sources scripts/*.sh .ci/run
check mypy "$VENV/bin/mypy"
check clang-tidy run_clang_tidy
[[ -z $nvcc ]] || check "shared loads" check_shared_loads
((${#failed[@]} == 0)) || stop "these checks failed: ${failed[*]}"
