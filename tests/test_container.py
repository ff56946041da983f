"""The image that `make container` built, through Docker or buildah."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import fastbev

IMAGE = os.environ.get("FASTBEV_TEST_CONTAINER")
ENGINE = os.environ.get("CONTAINER_ENGINE")
DEMO = "/usr/local/share/fastbev/demo.bev"

pytestmark = pytest.mark.skipif(not IMAGE, reason="run make test-container, which builds the image")


def output(*command):
    return subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, timeout=300)


def innermost(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()
    return innermost(int(children[0])) if children else pid


class Image:
    def __init__(self, config, runner):
        self.config, self.runner = config, runner

    def app(self, *arguments):
        return self.runner(*self.config["Entrypoint"], *(arguments or self.config["Cmd"]))

    def shell(self, script):
        return output(*self.runner("sh", "-c", script))


@pytest.fixture(scope="module")
def image():
    if Path(ENGINE).name == "buildah":
        config = json.loads(output(ENGINE, "inspect", "--type", "image", IMAGE))["OCIv1"]["config"]
        container = output(ENGINE, "from", "--pull-never", IMAGE).strip()
        yield Image(config, lambda *command: [ENGINE, "run", container, "--", *command])
        output(ENGINE, "rm", container)
    else:
        config = json.loads(output(ENGINE, "image", "inspect", IMAGE))[0]["Config"]
        run = [ENGINE, "run", "--rm", "--entrypoint"]
        yield Image(config, lambda program, *arguments: [*run, program, IMAGE, *arguments])


def test_it_verifies_the_demo_by_default(image):
    assert "every stage is within" in output(*image.app())


def test_it_finds_boxes_in_the_demo(image):
    lines = [json.loads(line) for line in output(*image.app("run", DEMO)).splitlines()]
    assert lines
    assert all(line["boxes"] for line in lines)


def test_its_user_is_not_root_and_cannot_change_the_program(image):
    assert image.shell("id -u; id -g").split() == ["10001", "10001"]
    assert image.shell("find /data /opt /usr -writable ! -type l").split() == ["/data"]


def test_it_has_no_compiler_and_no_python(image):
    files = image.shell("find / -xdev ! -readable -prune -o ! -type d -executable -print").split()
    names = {Path(file).name for file in files}
    assert "fastbev_app" in names
    tools = {"cc", "c++", "gcc", "g++", "cc1", "cc1plus", "clang", "nvcc", "as", "ld", "cmake"}
    assert not {name for name in names if name in tools or name.startswith("python")}


def test_it_is_under_300_mb(image):
    listing = image.shell("find / -xdev ! -readable -prune -o -type f -printf '%s\\n'")
    megabytes = sum(map(int, listing.split())) / 1e6
    print(f"{megabytes:.0f} MB")
    assert 10 < megabytes < 300


def test_sigterm_ends_a_run_that_waits_for_its_next_frame(image):
    assert image.config["Entrypoint"] == ["/usr/local/bin/fastbev_app"]
    command = [*image.config["Entrypoint"], "run", DEMO, "--poses", "poses"]
    script = "mkfifo poses; exec 3<>poses; echo 1 1 0 0 0 0 1 0 0 0 0 1 0 >&3; "
    for camera in fastbev.Bundle.open("demo").rig:
        script += f"truncate --size {2 * camera.height * camera.width * 3} {camera.name}; "
        command += ["--camera", f"{camera.name}={camera.name}"]
    command = image.runner("sh", "-c", f'cd /tmp; {script} exec "$@"', "sh", *command)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **streams) as run:
        try:
            first = run.stdout.readline()
            # Docker's client passes a signal on. buildah does not, but the program is its child.
            os.kill(innermost(run.pid), signal.SIGTERM)
            assert run.wait(timeout=30) == 0
        finally:
            run.kill()
    assert json.loads(first)["frame"] == "0"
