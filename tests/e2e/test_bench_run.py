"""bench/run works from end to end. What it measures here means nothing."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest
from harness import BUILD, DISK_FOLDER, ROOT, Lab

RUN = ROOT / "bench/run"


def run_briefly(lab: Lab, *arguments: str, build: Path = BUILD,
                spdk: str = "") -> "subprocess.CompletedProcess[str]":
    return lab.run_program(RUN, "--build", build, "--rounds", 1, "--seconds", "0.1",
                           "--size-mib", 8, "--json", "out.json", *arguments, status=None,
                           env={"SPDK_DIR": spdk})


def results(lab: Lab) -> dict[str, Any]:
    return {case["name"]: case for case in json.loads(lab.path("out.json").read_text())}


def build_that_first_runs(lab: Lab, shell_line: str) -> Path:
    """A build with only a farblock, whose arguments `shell_line` sees first."""
    program = lab.path("build/farblock")
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\n{shell_line}\nexec "{BUILD}/farblock" "$@"\n')
    program.chmod(0o755)
    return program.parent


@pytest.mark.slow
def test_ratios_and_the_exit_status_follow_from_the_samples(lab: Lab) -> None:
    done = run_briefly(lab, "shm-read", "tcp-write")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    shm = results(lab)["shm-read"]
    (ours,), (floor,) = shm["samples"]["farblock"], shm["samples"]["memcpy"]
    ratio = ours["operations/s"] / floor["operations/s"]
    assert [goal["values"] for goal in shm["goals"]] == [[ratio]]
    missed = ratio < shm["goals"][0]["at_least"]
    assert (done.returncode == 3) == ("MISSED" in done.stdout) == missed


@pytest.mark.slow
@pytest.mark.parametrize("spdk, why", [("", "SPDK_DIR is not set"), ("nowhere", "is missing")])
def test_a_run_without_spdk_says_so(lab: Lab, spdk: str, why: str) -> None:
    done = run_briefly(lab, "tcp-write", spdk=spdk)
    assert done.returncode == 0, done.stdout + done.stderr
    assert why in results(lab)["tcp-write"]["absent"]["SPDK"]
    assert "SPDK did not run" in done.stdout
    assert "against SPDK: not measured" in done.stdout


@pytest.mark.slow
def test_a_volume_with_the_wrong_data_fails_its_case(lab: Lab) -> None:
    done = run_briefly(lab, "shm-read", build=build_that_first_runs(lab, '[ "$1" = copy ] && exit'))
    assert done.returncode == 1
    assert "shm-read: FAILED" in done.stdout and "--storage-plain-content" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("case", ["shm-read", "tcp-write", "file-large", "bridge-spdk"])
def test_a_failed_verifying_pass_fails_its_case(lab: Lab, case: str) -> None:
    build = build_that_first_runs(lab, 'case "$*" in *--verify*) exit 1 ;; esac')
    done = run_briefly(lab, case, "--disk-folder", DISK_FOLDER, build=build)
    assert done.returncode == 1
    assert f"{case}: FAILED" in done.stdout and "--verify" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gnuplot"), reason="gnuplot is optional, and missing")
def test_the_plot_names_the_sides_that_ran(lab: Lab) -> None:
    done = run_briefly(lab, "--plot", "out.svg", "curve-tcp-[12]")
    assert done.returncode == 0, done.stdout + done.stderr
    words = {text.strip() for text in ElementTree.parse(lab.path("out.svg")).getroot().itertext()}
    assert "farblock" in words and "SPDK" not in words


def test_headline_selects_the_main_table(lab: Lab) -> None:
    listed = lab.run_program(RUN, "--list", "headline").stdout
    names = {line.split()[0] for line in listed.splitlines()}
    assert {"tcp-read", "shm-latency", "bridge-tcp", "file-large", "idle-after-shm"} <= names
    assert not any(name.startswith(("curve-", "fabric-", "tls-")) for name in names)


@pytest.mark.slow
def test_a_keyed_case_measures_its_floors(lab: Lab) -> None:
    done = run_briefly(lab, "tls-write", "tls-large")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    for name in ("tls-write", "tls-large"):
        samples = results(lab)[name]["samples"]
        for side in ("farblock", "no key, plus the cipher", "bare libssl"):
            assert samples[side][0]["operations/s"] > 0
            assert samples[side][0]["p99, us"] > 0


def test_a_folder_without_openssl_is_not_measured_as_if_it_had_one(lab: Lab) -> None:
    done = run_briefly(lab, "tls-read-openssl", "--openssl", lab.path("."))
    assert done.returncode == 1
    assert "does not load OpenSSL from" in done.stdout


@pytest.mark.slow
def test_a_local_disk_is_measured_under_a_light_load_and_on_a_busy_host(lab: Lab) -> None:
    done = run_briefly(lab, "local-paced-1000", "busy-one-local-32")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    for name in ("local-paced-1000", "busy-one-local-32"):
        (sample,) = results(lab)[name]["samples"]["farblock"]
        assert sample["p99, us"] > 0 and sample["daemons, % of a core"] > 0


@pytest.mark.slow
def test_a_copy_is_timed_over_a_delay(lab: Lab) -> None:
    if not Path("/dev/net/tun").exists():
        pytest.skip("only this benchmark needs TUN devices, and this kernel has none")
    done = run_briefly(lab, "copy-out-10ms")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    samples = results(lab)["copy-out-10ms"]["samples"]
    assert all(samples[side][0]["seconds"] > 0.05 for side in ("farblock", "nbdcopy"))


@pytest.mark.slow
def test_the_result_of_a_timed_copy_is_checked(lab: Lab) -> None:
    done = run_briefly(lab, "copy-between-sparse")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    done = run_briefly(lab, "copy-in", build=build_that_first_runs(lab, '[ "$1" = copy ] && exit'))
    assert done.returncode == 1 and "differs from its source" in done.stdout


def test_an_unknown_case_is_wrong_usage(lab: Lab) -> None:
    assert "--list" in lab.run_program(RUN, "shm-raed", status=2).stderr


def test_a_plot_of_no_curve_is_wrong_usage(lab: Lab) -> None:
    assert "curve-*" in lab.run_program(RUN, "--plot", "out.svg", "shm-read", status=2).stderr


@pytest.mark.slow
def test_busy_and_paced_cases_give_processor_time_and_p99_for_both_sides(lab: Lab) -> None:
    done = run_briefly(lab, "busy-all-tcp-32", "paced-tcp-1000")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    assert len(results(lab)) == 2
    for case in results(lab).values():
        for side in ("farblock", "qemu-storage-daemon on nbdkit"):
            (sample,) = case["samples"][side]
            assert sample["p99, us"] > 0 and sample["daemons, % of a core"] > 0


@pytest.mark.slow
def test_many_disks_and_a_light_one_beside_a_heavy_one_are_measured(lab: Lab) -> None:
    done = run_briefly(lab, "many-shm", "many-tcp", "neighbour-shm")
    assert done.returncode in (0, 3), done.stdout + done.stderr
    assert all(goal["values"] for case in results(lab).values() for goal in case["goals"])
    assert len(results(lab)) == 3
