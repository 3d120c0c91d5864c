"""A release wheel, in a fresh Debian and under each MPI."""

import platform
import re
import shutil
import sys
import zipfile

import pytest

from support import launch

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("wheels")]


def release_wheel(version):
    with launch.locked("wheels"):
        launch.succeed([launch.ROOT / "tools/wheels", version], timeout=1800)
    tag = "cp" + version.replace(".", "")
    (wheel,) = (launch.ROOT / "dist").glob(f"roundel-*-{tag}-manylinux_2_28_x86_64.whl")
    return wheel


@pytest.fixture
def debian(tmp_path):
    """The root folder of this machine's release of Debian, with Python and nothing else."""
    launch.need(shutil.which("debootstrap"), "debootstrap")
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    query = "--format", "$(REPO_URI)", "Label: Debian", f"Codename: {release}"
    mirror = launch.succeed(["apt-get", "indextargets", *query]).split()[0]
    options = "--variant=minbase", "--include=python3-venv,ca-certificates"
    root = tmp_path / "debian"
    launch.succeed(["debootstrap", *options, release, root, mirror], timeout=1200)
    for name in "hosts", "resolv.conf", "ssl/certs/ca-certificates.crt":  # to reach PyPI as we do
        shutil.copy(f"/etc/{name}", root / "etc" / name)
    yield root
    shutil.rmtree(root)


def inside(root, *command):
    mounts = f"for name in dev proc sys; do mount --rbind /$name {root}/$name; done"
    chroot = "unshare", "--mount", "sh", "-ec", f'{mounts}; exec chroot "$@"', "sh", root
    variables = "PATH=/env/bin:/usr/bin", "PIP_CERT=/etc/ssl/certs/ca-certificates.crt"
    return [*chroot, "env", "-i", *variables, *command]


def test_it_trains_in_a_debian_with_no_compiler_or_mpi(debian):
    assert not [*debian.glob("usr/bin/[cg]cc*"), *debian.rglob("libmpi*"), *debian.rglob("*hwloc*")]
    (python,) = debian.glob("usr/bin/python3.*")
    wheel = release_wheel(python.name.removeprefix("python"))
    for file in wheel, launch.EXAMPLE:
        shutil.copy(file, debian)
    launch.succeed(inside(debian, "python3", "-m", "venv", "env"))
    install = "pip", "install", "--no-compile", "--no-cache-dir"
    launch.succeed(inside(debian, *install, f"/{wheel.name}[torch,examples]"), timeout=1800)

    job = "--standalone", "--nproc-per-node=2", launch.EXAMPLE.name, "--epochs", 10
    launch.assert_trained(launch.succeed(inside(debian, "roundel", "run", *job)), 2)
    torchrun = *launch.on_loopback(), *inside(debian, "torchrun", *job)
    launch.assert_trained(launch.succeed(torchrun), 2)

    assert "[ ] MPI" in launch.succeed(inside(debian, "roundel", "--check-build"))
    launch.succeed(inside(debian, *install, f"/{wheel.name}[mpi]"))
    doctor = launch.succeed(inside(debian, "roundel", "doctor", "--mpi", "-np", 2))
    assert re.search("MPI: MPICH.*sums correct", doctor, re.DOTALL), doctor


def test_it_passes_the_tests_of_each_mpi_and_of_slurm(tmp_path):
    wheel = release_wheel("{}.{}".format(*sys.version_info))
    assert any(
        name.endswith("licenses/hwloc/COPYING") for name in zipfile.ZipFile(wheel).namelist()
    )
    launch.succeed([sys.executable, "-m", "venv", tmp_path])
    launch.succeed([tmp_path / "bin/pip", "install", "--no-deps", wheel])
    launch.lend_packages(tmp_path)
    (module,) = tmp_path.rglob("roundel/_core*.so")
    assert ".nv_fatbin" in launch.succeed(["readelf", "--sections", module])
    for binary in module, *tmp_path.glob("bin/roundel*"):
        assert "PATH)" not in launch.succeed(["readelf", "--dynamic", binary])
    tests = (f"tests/launcher/test_{name}.py" for name in ("other_mpis", "slurm", "without_mpi"))
    command = tmp_path / "bin/python", "-m", "pytest", "-q", "-m", "full or not full", *tests
    path = {"PATH": launch.with_first_on_path(tmp_path / "bin")}
    launch.succeed(command, path, timeout=2400, cwd=launch.ROOT)
