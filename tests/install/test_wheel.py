"""The wheel's contents. `make install-test` also installs and uses the wheel."""

import tomllib
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
PACKAGES = [ROOT / "otoflow", *(file.parent for file in ROOT.glob("*/otoflow_*/__init__.py"))]


def list_files(directory, prefix):
    return {
        f"{prefix}/{file.relative_to(directory)}"
        for file in directory.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }


def test_the_wheel_contains_every_package_file_and_the_manifests(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert "otoflow/templates/report.html" in wheel_files
    assert wheel_files == list_files(ROOT / "manifests", "otoflow/manifests").union(
        *(list_files(package, package.name) for package in PACKAGES)
    )


def test_the_docker_context_includes_every_source_of_the_wheel():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    included_paths = [
        line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")
    ]
    for directory in (*build["packages"], *build["force-include"]):
        assert any(Path(directory).is_relative_to(included_path) for included_path in included_paths), (
            directory
        )
