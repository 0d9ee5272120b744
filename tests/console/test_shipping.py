"""Packaging: the console is served from a built wheel by the demo command."""

import os
import re
import subprocess
import sys
import zipfile

import httpx2
from hatchling.builders.wheel import WheelBuilder

from standoff_server import console
from tests.support import ENROLLED, PHOTO_PATHS, REPOSITORY_ROOT


def test_demo_from_built_wheel_serves_console_with_pending_reviews(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY_ROOT)).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path / "installed")
    for name in ENROLLED[:3]:
        (tmp_path / "faces" / name).mkdir(parents=True)
        for path in PHOTO_PATHS[name][:2]:
            (tmp_path / "faces" / name / path.name).write_bytes(path.read_bytes())
    (tmp_path / "scratch").mkdir()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    environment["TMPDIR"] = str(tmp_path / "scratch")
    command = [sys.executable, "-m", "standoff", "demo", "faces", "--http", "127.0.0.1:0"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output:
                output += (line := demo.stdout.readline())
                assert line, output
            url, key = re.search(r"http://\S+", output)[0], re.search(r"so_\S+", output)[0]
            bearer = {"Authorization": f"Bearer {key}"}
            with httpx2.Client(base_url=url, headers=bearer, trust_env=False, timeout=60) as http:
                assert http.get("/v1/galleries/demo/review-summary").json()["waiting"] > 0
                assert "Standoff" in http.get("/").text
                for file in console.STATIC_DIRECTORY.rglob("*.*"):
                    response = http.get(
                        f"/console/{file.relative_to(console.STATIC_DIRECTORY).as_posix()}"
                    )
                    assert response.content == file.read_bytes()
        finally:
            demo.terminate()
    assert demo.returncode == 0
    assert not list((tmp_path / "scratch").rglob("*.db"))
