"""JAX fixes its devices when it starts, so each arrangement runs in a process of its own."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.devices.fits import FITS, Y

ROOT = Path(__file__).parents[2]


def start(file, num_devices, *options):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(num_devices)}
    command = [sys.executable, "-m", "tests.devices.fits", file, *options]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | settings)


def finish(*processes):
    try:
        assert [process.wait(600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def alone():
    with jax.default_device(jax.devices()[0]):
        return {name: fit() for name, fit in FITS.items()}


def check(results, alone, num_devices):
    for name, draws in alone.items():
        assert results[f"{name} devices"] == num_devices, name
        np.testing.assert_allclose(results[name], draws, atol=1e-3 * draws.std(), err_msg=name)
    precision = 1 / 10**2 + len(Y) / 2**2
    for name in ("chains", "particles"):
        assert results[name].mean() == pytest.approx(Y.sum() / 2**2 / precision, abs=0.05)
        assert results[name].std() == pytest.approx(precision**-0.5, rel=0.1)


def test_four_devices_share_the_work_and_give_the_same_draws(alone, tmp_path):
    finish(start(tmp_path / "draws.npz", 4))
    results = np.load(tmp_path / "draws.npz")
    check(results, alone, 4)
    assert results["pinned devices"] == 1
    assert results["share of the work"] == pytest.approx([1 / 4, 1 / 4], abs=0.05)


def test_two_processes_share_a_fit_until_their_work_differs(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    files = [tmp_path / f"{number}.npz" for number in range(2)]
    finish(*(start(f, 1, "--process", str(n), "--port", port) for n, f in enumerate(files)))
    for number, results in enumerate(map(np.load, files)):
        check(results, alone, 2)
        np.testing.assert_allclose(results["own data"], alone["urn"] + 100 * number)
        (message,) = results["warnings"]
        assert "different work" in message
