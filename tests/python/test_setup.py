"""The decisions of the Makefile and its scripts, on a made-up machine whose programs only keep a log."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import requests
from matrices import quick_and_full
from mock_hub import MockHub

ROOT = Path(__file__).resolve().parents[2]
DEFAULT, SPARE = "Qwen/Qwen3.5-0.8B", "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_PROGRAMS = "bash cat cp dirname env find grep make mkdir mktemp nproc printf realpath rm sed uname xargs"
TOOLKIT = [f"{name}-13-0" for name in ("cuda-compiler", "cuda-cudart-dev", "cuda-cupti-dev", "libcublas-dev")]
KEYRING = (
    "https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb"
)


class Machine:
    """Ubuntu 24.04, as root, with every package and no GPU. Nothing on its PATH reaches the network."""

    def __init__(self, root):
        self.root, self.log = root, root / "log"
        self.build = root / "the build"
        (root / "bin").mkdir()
        for name in REAL_PROGRAMS.split():
            (root / "bin" / name).symlink_to(shutil.which(name))
        for name in ["cc", "c++", "cmake", "ninja", "openssl", "curl", "dpkg", "apt-get", "ctest"]:
            self.program(f"bin/{name}")
        self.program("bin/apt-cache", "exit 100")
        self.program("bin/id", "echo 0")
        self.program("bin/sudo", '"$@"')
        self.program("the build/kaon")
        self.program("venv/bin/python")
        self.lacks()
        self.write("etc/os-release", 'ID=ubuntu\nVERSION_ID="24.04"\n')
        self.write("the build/Testing/Temporary/LastTest.log", "[  PASSED  ] 1 test(s).\n")
        self.write("the build/pytest.xml", '<testsuite skipped="0"/>')
        self.variables = {}

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def program(self, path, body=""):
        record = f"""printf '%s\\n' "$(printf '%s\\t' "${{0##*/}}" "$@")" >>"{self.log}\""""
        self.write(path, f"#!/bin/bash\n{record}\n{body}\n")
        (self.root / path).chmod(0o755)

    def lacks(self, *packages):
        answer = f'[[ " {" ".join(packages)} " == *" $name "* ]] || echo installed'
        self.program("bin/dpkg-query", f'for name in "${{@:4}}"; do {answer}; done')

    def gpu(self, capability, cuda="13.0"):
        self.program(
            "bin/nvidia-smi", f'if (($#)); then echo {capability}; else echo "| CUDA Version: {cuda} |"; fi'
        )

    def pci_device(self, vendor, device):
        self.write("sys/bus/pci/devices/0000:17:00.0/vendor", f"0x{vendor}\n")
        self.write("sys/bus/pci/devices/0000:17:00.0/device", f"0x{device}\n")

    def toolkit(self, release, folder="usr/local/cuda", whole=True):
        version = f"echo 'Cuda compilation tools, release {release}, V{release}.1'"
        self.program(
            f"{folder}/bin/nvcc", f"if [[ $1 == --version ]]; then {version}; else {str(whole).lower()}; fi"
        )
        return self.root / folder / "bin/nvcc"

    def offers_toolkit(self, release):
        self.toolkit(release, "package")
        target = self.root / f"usr/local/cuda-{release}"
        wanted = f"*cuda-compiler-{release.replace('.', '-')}*"
        self.program(
            "bin/apt-get",
            f"[[ $* != {wanted} ]] || {{ mkdir -p {target}; cp -r {self.root}/package/bin {target}; }}",
        )
        return target / "bin/nvcc"

    def start(self, *args):
        self.log.write_text("")
        environment = self.variables | {"PATH": f"{self.root}/bin", "KAON_SYSTEM_ROOT": str(self.root)}
        command = [self.root / "bin/make", "-C", ROOT, f"BUILD={self.build}", f"VENV={self.root}/venv", *args]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    def make(self, *args, ok=True):
        with self.start(*args) as process:
            said = process.communicate(timeout=60)[1]
        assert (process.returncode == 0) == ok, said
        return said

    def calls(self, program):
        lines = [line.split("\t")[:-1] for line in self.log.read_text().splitlines()]
        return [words[1:] for words in lines if words[0] == program]

    def installed(self):
        return [
            word
            for call in self.calls("apt-get")
            if call[0] == "install"
            for word in call[1:]
            if word[0] != "-"
        ]

    def chosen_nvcc(self):
        options = dict(word.split("=", 1) for word in self.calls("cmake")[0] if word.startswith("-D"))
        return Path(options["-DCMAKE_CUDA_COMPILER"]) if options["-DKAON_CUDA"] == "ON" else None


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_ready_machine_installs_nothing_and_serves_the_default(machine):
    machine.lacks("libcurl4-openssl-dev", "libcmocka-dev")
    assert "building for the CPU alone" in machine.make("serve")
    assert not machine.calls("apt-get")
    assert machine.calls("kaon") == [["download", DEFAULT], ["serve", f"--model={DEFAULT}"]]


@pytest.mark.parametrize("user", [0, 1000])
def test_only_what_is_missing_is_installed(machine, user):
    machine.program("bin/id", f"echo {user}")
    machine.lacks("libsodium-dev", "libcurl4-openssl-dev", "libcurl4-gnutls-dev")
    (machine.root / "bin/ninja").unlink()
    machine.make("serve")
    assert machine.installed() == ["ninja-build", "libsodium-dev", "libcurl4-openssl-dev"]
    assert len(machine.calls("sudo")) == (2 if user else 0)


def test_without_root_it_stops_with_the_command(machine):
    machine.program("bin/id", "echo 1000")
    (machine.root / "bin/sudo").unlink()
    machine.lacks("libmd-dev")
    assert "apt-get install libmd-dev" in machine.make("serve", ok=False)
    assert not machine.calls("cmake")


def test_plain_make_installs_nothing_but_says_what_is_missing(machine):
    machine.lacks("libevent-dev")
    machine.program("bin/cmake", "exit 1")
    assert "apt-get install libevent-dev" in machine.make(ok=False)
    machine.gpu("9.0")
    assert f"apt-get install {' '.join(TOOLKIT)}" in machine.make(ok=False)
    assert not machine.calls("apt-get")


def test_only_a_refused_default_is_swapped(machine):
    machine.program("the build/kaon", "[[ $* != *Qwen* ]] || exit 69")
    assert f"{DEFAULT}, so serving {SPARE} instead" in machine.make("serve", "ARGS=--port 1")
    assert machine.calls("kaon")[-1] == ["serve", f"--model={SPARE}", "--port", "1"]
    for choice in (f"MODEL={DEFAULT}", "ARGS=--revision=v1", f"ARGS=--model {DEFAULT}"):
        machine.make("serve", choice, ok=False)
        assert SPARE not in machine.log.read_text()
    machine.program("the build/kaon", "exit 1")
    machine.make("serve", ok=False)
    assert machine.calls("kaon") == [["download", DEFAULT]]


def test_model_and_flags_stay_text(machine):
    trace = machine.root / "ran"
    code = f"$(shell mkdir {trace}) $(mkdir {trace}) `mkdir {trace}`; mkdir {trace} #*"
    model = f"""--my "own' {code}"""
    machine.make("serve", f"MODEL={model}", f"""ARGS=--hf-overrides '{{"a": 1}}' * '{code}' $HOME""")
    assert machine.calls("kaon") == [
        ["serve", f"--model={model}", "--hf-overrides", '{"a": 1}', "*", code, "$HOME"]
    ]
    assert not trace.exists()
    assert "not closed" in machine.make("serve", "ARGS=--api-key 'x", ok=False)


@pytest.mark.parametrize(
    "found", quick_and_full(["no toolkit", "no driver"], ["an old toolkit", "no cuBLAS"])
)
def test_a_hopper_card_gets_the_toolkit(machine, found):
    nvcc = machine.offers_toolkit("13.0")
    machine.gpu("9.0")
    if found == "an old toolkit":
        machine.toolkit("12.9")
    elif found == "no cuBLAS":
        machine.toolkit("13.0", whole=False)
    elif found == "no driver":
        machine.program("bin/nvidia-smi", "exit 9")
        machine.pci_device("10de", "2330")
    assert ("no working driver" in machine.make("serve")) == (found == "no driver")
    assert machine.calls("curl")[0][-1] == KEYRING
    assert machine.installed() == TOOLKIT
    assert machine.chosen_nvcc() == nvcc


def test_the_toolkit_suits_the_driver_and_a_known_repository_is_not_added_again(machine):
    machine.gpu("9.0", cuda="13.2")
    machine.toolkit("14.0")
    machine.program("bin/apt-cache")
    nvcc = machine.offers_toolkit("13.0")
    assert "the driver runs only CUDA 13" in machine.make("serve")
    assert machine.chosen_nvcc() == nvcc
    assert not machine.calls("curl")
    machine.gpu("9.0", cuda="12.9")
    assert "only CUDA 12, and Kaon needs 13; update it" in machine.make("serve", ok=False)


@pytest.mark.parametrize(
    "failing", quick_and_full(["apt-get"], ["curl", "dpkg", "nothing, yet no nvcc appears"])
)
def test_a_failed_toolkit_install_stops_with_the_commands(machine, failing):
    machine.gpu("9.0")
    machine.program(f"bin/{failing}", "exit 1")
    said = machine.make("serve", ok=False)
    assert f"curl -fLO {KEYRING}\n    dpkg -i cuda-keyring_1.1-1_all.deb\n" in said
    assert not machine.calls("cmake")


def test_a_hopper_card_is_left_idle_only_on_request(machine):
    machine.gpu("9.0")
    machine.write("etc/os-release", "ID=debian\n")
    assert "add CUDA=off" in machine.make("serve", ok=False)
    assert "as CUDA=off asks" in machine.make("serve", "CUDA=off")
    assert machine.chosen_nvcc() is None


@pytest.mark.parametrize(
    ("capability", "pci"), quick_and_full([("8.9", "10de 2330")], [(None, "10de 20b0"), (None, "8086 2330")])
)
def test_other_cards_get_no_toolkit(machine, capability, pci):
    if capability:
        machine.gpu(capability)
    machine.pci_device(*pci.split())
    assert "found no Hopper GPU" in machine.make("serve")
    assert not machine.calls("apt-get")
    assert "CUDA=on asks" in machine.make("serve", "CUDA=on", ok=False)


def test_a_toolkit_that_comes_later_is_picked_up(machine):
    machine.make()
    assert machine.chosen_nvcc() is None
    for folder in ("usr/local/cuda-13.0", "usr/local/cuda"):
        nvcc = machine.toolkit("13.0", folder)
        machine.make()
        assert machine.chosen_nvcc() == nvcc
        assert not (machine.build / "CMakeCache.txt").exists()
        machine.write("the build/CMakeCache.txt", f"CMAKE_CUDA_COMPILER:FILEPATH={nvcc}\n")
    machine.make()
    assert (machine.build / "CMakeCache.txt").exists()


@pytest.mark.parametrize(("fails", "n_installs"), [("never", 1), ("*--no-index*", 3), ("*-index*", 3)])
def test_python_packages_are_installed_only_when_not_current(machine, fails, n_installs):
    machine.program("venv/bin/python", f"[[ $* != {fails} ]]")
    assert ("from PyPI" in machine.make("test")) == (fails == "*-index*")
    assert sum(call[:3] == ["-m", "pip", "install"] for call in machine.calls("python")) == n_installs
    assert machine.calls("python")[-1][-2:] == ["-m", "not full"]


@pytest.mark.parametrize(
    ("path", "body"), [("bin/ctest", "exit 8"), ("venv/bin/python", "[[ $2 != pytest ]]")]
)
def test_a_failing_suite_fails_make_test(machine, path, body):
    machine.program(path, body)
    machine.make("test", ok=False)


@pytest.mark.parametrize(
    ("report", "text"),
    [("pytest.xml", '<skipped message="why"/>'), ("Testing/Temporary/LastTest.log", "[  SKIPPED ] a")],
)
def test_skips_fail_only_where_they_are_forbidden(machine, report, text):
    machine.make("test", "NO_SKIPS=1")
    machine.write(f"the build/{report}", text)
    machine.make("test")
    assert "tests were skipped" in machine.make("test", "NO_SKIPS=1", ok=False)


@pytest.mark.parametrize(
    ("permitted", "flags"),
    [
        ("*", ["--net"]),
        ("--user*", ["--user", "--map-current-user", "--keep-caps", "--net"]),
        ("nothing", None),
    ],
)
def test_agents_run_in_a_network_namespace_or_not_at_all(machine, permitted, flags):
    machine.program("bin/ip")
    machine.program("bin/unshare", f"[[ $* == {permitted} ]]")
    said = machine.make("test-agents", f"AGENTS_VENV={machine.root}/venv", ok=bool(flags))
    runs = [call[: call.index("sh")] for call in machine.calls("unshare") if "pytest" in call]
    assert runs == ([flags] if flags else [])
    assert not any("pytest" in call for call in machine.calls("python"))
    assert flags or "never run with a network" in said


def test_clean_removes_only_a_build_folder(machine):
    assert "is not a build folder" in machine.make("clean", ok=False)
    (machine.build / "CMakeFiles").mkdir()
    machine.make("clean")
    assert not machine.build.exists()


def test_the_real_binary_serves_the_spare_model_when_the_hub_refuses_the_default(
    machine, build_dir, trained_folder
):
    machine.program("the build/kaon", f'exec "{build_dir}/kaon" "$@"')
    with MockHub(machine.root) as hub:
        hub.publish(
            SPARE, {path.name: path.read_bytes() for path in trained_folder.iterdir() if path.is_file()}
        )
        machine.variables = {"HF_ENDPOINT": hub.front.url, "HOME": str(machine.root)}
        with machine.start("serve", "ARGS=--port 0 --kv-cache-tokens 8192 --max-num-seqs 2") as process:
            try:
                url = next(
                    word for line in process.stderr for word in line.split() if word.startswith("http://")
                )
                models = requests.get(f"{url.removesuffix('/v1')}/v1/models", timeout=60).json()
            finally:
                process.send_signal(signal.SIGTERM)
    assert [model["id"] for model in models["data"]] == [SPARE]
    assert hub.seen[0].path == f"/api/models/{DEFAULT}/revision/main"
