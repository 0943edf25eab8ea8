import json
import os
import shutil
import subprocess
import sys

import pytest

from nsyspipe.audit import audit, changes, count_checks
from nsyspipe.report.audit import render
from tests.audit.hosts import CPUS, DOWNSTREAM, GPUS, RANKS, SERVER, build, config, cpuinfo, device, put

FIVE = {"cpu_driver", "kernel_version", "numa_balancing", "cpu_idle_states", "pcie_max_read_request"}
GPU, PORT, PROC = GPUS[0], "0000:12:00.0", f"proc/{RANKS[0]}"
DRIVER, RELEASE = f"{CPUS}/cpu0/cpufreq/scaling_driver", "proc/sys/kernel/osrelease"
THP, SLICE = "sys/kernel/mm/transparent_hugepage", "sys/fs/cgroup/llm.slice"
ACPI = {DRIVER: "acpi-cpufreq"}
INTEL = {"proc/cpuinfo": cpuinfo("GenuineIntel", 6, 143)}
ZEN_1, ZEN_2 = ({"proc/cpuinfo": cpuinfo(family=23, model=model, flags="fpu")} for model in (1, 49))
VM = {"proc/cpuinfo": cpuinfo(flags="fpu hypervisor")}


@pytest.fixture
def faulty(tmp_path):
    return build(tmp_path / "faulty", mended=False)


@pytest.fixture
def mended(tmp_path):
    return build(tmp_path / "mended", mended=True)


def having(status, result):
    return {row["check"] for row in result["checks"] if row["status"] == status}


def first(check, result):
    return next(row for row in result["checks"] if row["check"] == check)


def quota(throttled):
    stat = f"nr_periods 1000\nnr_throttled {throttled}"
    return {f"{SLICE}/cpu.max": "400000 100000", f"{SLICE}/cpu.stat": stat}


def environ(*entries):
    return {f"{PROC}/environ": "\0".join([*entries, "KEY=secret", ""]).encode()}


def test_the_five_faults_are_flagged_and_only_they(faulty, cli):
    done = cli("audit", "--root", faulty, "--pid", SERVER, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["pids"], having("fault", result)) == (0, RANKS, FIVE)
    for row in result["checks"]:
        if row["status"] == "fault":
            assert all(row[key] for key in ("found", "wanted", "affects", "fix", "note"))
    assert "secret" not in done.stdout
    text = render(result, count_checks(result))
    assert text.startswith("5 faults")
    assert "FAULT pcie_max_read_request (8 GPUs)\n  found    512 bytes\n  wanted   4096 bytes" in text
    assert all(f"setpci -s {gpu}" in text for gpu in GPUS)


def test_the_mended_host_has_none_and_only_nvml_is_unknown(mended):
    result = audit(RANKS, mended)
    assert having("fault", result) == set()
    assert having("ok", result) >= FIVE
    assert {check.split("_")[0] for check in having("unknown", result)} == {"gpu"}


CASES = [
    (ACPI | INTEL, "cpu_driver", "fault", "acpi"),
    (ACPI | ZEN_2, "cpu_driver", "fault", "acpi"),
    (ACPI | ZEN_1, "cpu_driver", "info", "acpi"),
    ({f"{CPUS}/cpu5/cpufreq/scaling_governor": "powersave"}, "cpu_governor", "fault", "powersave on 1"),
    ({f"{CPUS}/cpu8/online": 0}, "cpu_governor", "ok", "performance"),
    ({f"{CPUS}/cpu7/cpuidle/state2/disable": 0}, "cpu_idle_states", "fault", "C2 (100 us) on 1"),
    (
        {f"{CPUS}/cpu7/cpuidle/state2/disable": 0, "dev/cpu_dma_latency": bytes(4)},
        "cpu_idle_states",
        "ok",
        "held",
    ),
    ({RELEASE: "6.8.0"}, "kernel_version", "ok", "6.8"),
    ({RELEASE: "6.9.0"} | ACPI, "kernel_version", "fault", "6.9"),
    ({RELEASE: "6.13-rc1"} | ACPI, "kernel_version", "ok", "6.13"),
    ({RELEASE: "5.4.0"} | INTEL, "kernel_version", "info", "5.4"),
    ({f"{THP}/enabled": "[always] madvise"}, "transparent_huge_pages", "ok", "defrag=madvise"),
    (
        {f"{THP}/enabled": "[always]", f"{THP}/defrag": "[always]"},
        "transparent_huge_pages",
        "fault",
        "always",
    ),
    ({device(GPUS[5], "iommu_group/type"): "DMA-FQ"}, "iommu", "fault", "translated"),
    ({device(GPU, "current_link_speed"): "2.5 GT/s PCIe"}, "pcie_link_speed", "unknown", "idle GPU"),
    ({device(GPU, "current_link_speed"): "Unknown"}, "pcie_link_speed", "unknown", "not reported"),
    (
        {device(GPU, "current_link_speed"): "16 GT/s", device(PORT, "max_link_speed"): "16 GT/s"},
        "pcie_link_speed",
        "info",
        "slot",
    ),
    ({device(GPU, "current_link_width"): 8}, "pcie_link_width", "fault", "x8"),
    ({device(GPU, "config"): config(aspm=2)}, "pcie_aspm", "fault", "L1"),
    ({device(GPU, "config"): config()[:64]}, "pcie_aspm", "unknown", "only root"),
    ({device(GPU, "config"): config()[:64], device(GPU, "link/l1_aspm"): 1}, "pcie_aspm", "fault", "L1"),
    ({device(GPU, "config"): config()[:64]}, "pcie_max_read_request", "unknown", "only root"),
    ({device(GPU, "config"): b"\xff" * 4096}, "pcie_max_read_request", "unknown", "no PCI Express"),
    ({device(PORT, "config"): config(DOWNSTREAM, acs=0x1D)}, "pcie_acs", "fault", "switch"),
    ({device(PORT, "config"): config(DOWNSTREAM, acs=0x01)}, "pcie_acs", "ok", "root port"),
    ({device(PORT, "config"): config(DOWNSTREAM)[:256]}, "pcie_acs", "unknown", "extended"),
    *((VM, check, "unknown", "virtual machine") for check in ("cpu_idle_states", "iommu", "pcie_acs")),
    (quota(300), "cgroup_quota", "fault", "4 CPUs"),
    (quota(0), "cgroup_quota", "info", "never"),
    (quota(300), "cgroup_throttling", "fault", "30.0%"),
    (quota(3), "cgroup_throttling", "ok", "0.3%"),
    (
        {
            f"{PROC}/cgroup": "4:cpu,cpuacct:/docker/abc\n0::/",
            ".dockerenv": "",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 150000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        },
        "cgroup_quota",
        "fault",
        "1.5 CPUs",
    ),
    ({"run/systemd/container": "lxc"}, "cgroup_quota", "unknown", "above it"),
    ({f"{PROC}/cgroup": "0::/../../lxc/100"}, "cgroup_quota", "unknown", "not visible"),
    ({f"{PROC}/status": "Cpus_allowed_list:\t0-7"}, "rank_affinity", "fault", "within 0-1,4-5 (node 0)"),
    ({f"{PROC}/status": "Cpus_allowed_list:\t2"}, "rank_affinity", "fault", "CPUs 2"),
    (
        {f"proc/{pid}/status": "Cpus_allowed_list:\t0" for pid in RANKS[:2]},
        "rank_affinity",
        "fault",
        "2 ranks",
    ),
    ({device(GPU, "numa_node"): -1}, "rank_affinity", "unknown", "firmware"),
    ({f"proc/driver/nvidia/gpus/{GPU}/information": "x"}, "rank_affinity", "unknown", "which GPU"),
    (environ("NCCL_P2P_DISABLE=1"), "nccl_variables", "fault", "NCCL_P2P_DISABLE=1"),
    (environ("NCCL_P2P_DISABLE=0"), "nccl_variables", "info", "NCCL_P2P_DISABLE=0"),
    (environ("NCCL_PROTO=^LL128"), "nccl_variables", "info", "LL128"),
    (environ("NCCL_PROTO=^LL,LL128"), "nccl_variables", "fault", "low-latency"),
    (environ("NCCL_DEBUG=INFO", "NCCL_COMM_ID=secret"), "nccl_variables", "ok", "INFO"),
    (environ("NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=INIT,COLL"), "nccl_variables", "fault", "logs every"),
    (
        {"etc/nccl.conf": "#NCCL_ALGO=Ring\nNCCL_P2P_LEVEL=LOC"},
        "nccl_variables",
        "fault",
        "NCCL_P2P_LEVEL=LOC",
    ),
]


@pytest.mark.parametrize(("files", "check", "status", "said"), CASES)
def test_each_check(mended, files, check, status, said):
    put(mended, files)
    row = first(check, audit(RANKS, mended))
    assert row["status"] == status
    assert said in f"{row['found']} {row['wanted']} {row['note']}"
    assert bool(row["fix"]) == (status == "fault")
    assert "secret" not in str(row)


def test_nothing_is_ok_on_a_host_that_cannot_be_read(tmp_path):
    rows = audit([1], tmp_path)["checks"]
    assert len({row["check"] for row in rows}) == 22
    assert all(row["status"] == "unknown" and row["note"] for row in rows)


@pytest.mark.parametrize("content", [b"", b"\x1b[2J\xff\xfe: 0 0"])
def test_garbled_files_are_never_ok(mended, content):
    for path in mended.rglob("*"):
        if path.is_file() and not path.is_symlink() and path.name not in ("vendor", "class"):
            path.write_bytes(content)
    result = audit(RANKS, mended)
    assert having("ok", result) == set()
    assert "\x1b" not in render(result, count_checks(result))


def test_a_pipe_in_a_copy_does_not_hang(mended):
    (mended / RELEASE).unlink()
    os.mkfifo(mended / RELEASE)
    assert first("kernel_version", audit((), mended))["status"] == "unknown"


@pytest.mark.skipif(not shutil.which("setpci"), reason="pciutils is not installed")
def test_lspci_agrees_and_the_fixes_work(faulty):
    def pciutils(program, *arguments):
        on_the_copy = ["-A", "linux-sysfs", "-O", f"sysfs.path={faulty}/sys/bus/pci"]
        done = subprocess.run([program, *on_the_copy, *arguments], capture_output=True, text=True, check=True)
        return done.stdout

    put(faulty, {device(PORT, "config"): config(DOWNSTREAM, acs=0x1D)})
    put(faulty, {device(GPU, "config"): config(read_request=512, aspm=2)})
    assert "MaxReadReq 512 bytes" in pciutils("lspci", "-vv", "-s", GPU)
    assert "ASPM L1 Enabled" in pciutils("lspci", "-vv", "-s", GPU)
    assert "ACSCtl:\tSrcValid+ TransBlk- ReqRedir+" in pciutils("lspci", "-vv", "-s", PORT)
    for check in ("pcie_max_read_request", "pcie_acs"):
        pciutils(*first(check, audit((), faulty))["fix"].split()[1:])
        assert first(check, audit((), faulty))["status"] == "ok"
    assert (faulty / device(GPU, "config")).read_bytes() == config(read_request=4096, aspm=2)


def test_changes_are_the_settings_that_differ(faulty, mended):
    found = changes(audit(RANKS, faulty), audit(RANKS, mended))
    assert {change["check"] for change in found} == FIVE
    assert {"check": "numa_balancing", "subject": "host", "before": "on", "after": "off"} in found


def test_load_restarts_and_lost_rights_are_not_changes(mended):
    put(mended, quota(20))
    before = audit(RANKS, mended)
    (mended / PROC).rename(mended / "proc/77")
    put(
        mended, quota(500) | {device(GPU, "current_link_speed"): "2.5 GT/s", device(GPU, "config"): bytes(64)}
    )
    assert changes(before, audit([77, *RANKS[1:]], mended)) == []
    assert changes(before, audit((), mended)) == changes({}, before) == changes({"checks": [3]}, before) == []


def test_a_gpu_that_is_gone_is_a_change(mended):
    before = audit((), mended)
    (mended / device(GPU, "")).unlink()
    gone = {"check": "pcie_link_width", "subject": f"GPU {GPU}", "before": "x16", "after": None}
    assert gone in changes(before, audit((), mended))


def test_a_real_server_whose_workers_have_set_their_titles(cli):
    pytest.importorskip("setproctitle")
    script = (
        "import os, sys, setproctitle\n"
        "if os.fork() == 0:\n"
        "    setproctitle.setproctitle('sglang::scheduler_TP0'); print(os.getpid(), flush=True)\n"
        "    sys.stdin.read()\n"
        "else: os.wait()"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = {"NCCL_P2P_DISABLE": "1", "API_KEY": "secret"}
    with subprocess.Popen([sys.executable, "-c", script], env=variables, **options) as server:
        worker = int(server.stdout.readline())
        done = cli("audit", "--pid", server.pid, "--json")
    result = json.loads(done.stdout)
    assert result["pids"] == [worker]
    assert first("nccl_variables", result)["found"] == "NCCL_P2P_DISABLE=1"
    assert "secret" not in done.stdout + done.stderr


USER = {"etc/passwd": "root:x:0:0::/root:/bin/sh\nserve:x:1000:1000::/home/secret:/bin/sh"}
OWN_CONF, OFF, ON = "home/secret/.nccl.conf", "NCCL_P2P_DISABLE=1", "NCCL_P2P_DISABLE=0"


@pytest.mark.parametrize(
    ("files", "found", "fix"),
    [
        ({OWN_CONF: OFF, "etc/nccl.conf": ON}, OFF, "~/.nccl.conf"),
        ({OWN_CONF: f"{ON}\n{OFF}", "etc/nccl.conf": OFF}, ON, None),
        ({OWN_CONF: OFF} | environ(ON), ON, None),
        ({"root/.nccl.conf": OFF} | environ("HOME=/root"), "none set", None),
        ({OWN_CONF: ON, "secret/n": OFF} | environ("NCCL_CONF_FILE=/secret/n"), OFF, "$NCCL_CONF_FILE"),
        ({OWN_CONF: ON, "etc/nccl.conf": OFF} | environ("NCCL_CONF_FILE=/gone"), OFF, "/etc/nccl.conf"),
        ({f"{PROC}/cwd/n.conf": OFF} | environ("NCCL_CONF_FILE=n.conf"), OFF, "$NCCL_CONF_FILE"),
        ({f"{PROC}/root/etc/nccl.conf": OFF, "etc/nccl.conf": ON}, OFF, "/etc/nccl.conf"),
        ({"etc/nccl.conf": "TORCH_NCCL_BLOCKING_WAIT=1\nNCCL_DEBUG\n"}, "none set", None),
    ],
)
def test_nccls_files_are_read_in_its_own_order(mended, files, found, fix):
    status = (mended / PROC / "status").read_text()
    put(mended, USER | {f"{PROC}/status": f"Uid:\t1000\t0\t0\t0\n{status}"} | files)
    row = first("nccl_variables", audit(RANKS, mended))
    assert row["found"] == found
    assert fix in row["fix"] if fix else row["fix"] is None
    assert "secret" not in str(row)


def test_without_root_on_this_host():
    script = (
        "import json, os; from nsyspipe.audit import audit\n"
        "if os.geteuid() == 0: os.setuid(65534)\n"
        "print(json.dumps(audit([1])))"
    )
    result = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    assert first("pcie_max_read_request", result)["status"] == "unknown"
    assert first("kernel_version", result)["found"] == os.uname().release


def test_bad_arguments(cli, tmp_path):
    for arguments, cause in [
        (("--root", tmp_path), "no readable sys or proc"),
        (("--pid", 2**23), "no process"),
    ]:
        done = cli("audit", *arguments)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
