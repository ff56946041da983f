import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny_model

BUILT = Path(__file__).parents[2] / "build/app/fastbev_app"


class App:
    """Runs the program in the test's folder."""

    def __init__(self, program, folder):
        self.program, self.folder, self.started = program, folder, []

    def start(self, *arguments, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [self.program, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=self.folder, text=True, **streams | options)
        self.started.append(process)
        return process

    def __call__(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def finish(self, process):
        out, err = process.communicate(timeout=120)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def lines(self, *arguments):
        done = self(*arguments)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def refusal(self, *arguments, status=1, **options):
        done = self(*arguments, **options)
        assert done.returncode == status, done.stderr
        last = done.stderr.splitlines()[-1]
        assert last.startswith("fastbev_app: ")
        return last

    def record(self, frames, extras=None):
        """Writes (images, pose, stamp) frames as raw files, and gives the options to read them."""
        lines, options = [], ["--poses", "poses.txt"]
        for index, (_, pose, stamp) in enumerate(frames):
            numbers = [*np.asarray(pose)[:3].ravel().tolist(), *(extras[index] if extras else [])]
            lines.append(" ".join(map(str, [stamp, *numbers])) + "\n")
        (self.folder / "poses.txt").write_text("".join(lines))
        for name in frames[0][0]:
            pixels = b"".join(images[name].tobytes() for images, *_ in frames if name in images)
            (self.folder / f"{name}.raw").write_bytes(pixels)
            options += ["--camera", f"{name}={name}.raw"]
        return options


@pytest.fixture
def app(tmp_path):
    if not os.environ.get("FASTBEV_TEST_APP"):
        pytest.skip("run make test-app, which builds the program afresh")
    program = Path(os.environ.get("FASTBEV_APP", BUILT))
    runner = App(program, tmp_path)
    yield runner
    for process in runner.started:
        with process:
            process.kill()


@pytest.fixture
def tiny(app):
    path = app.folder / "tiny.bev"
    path.write_bytes(tiny_model.bundle_bytes())
    return path


@pytest.fixture
def frames():
    return [tiny_model.frame(index) for index in range(3)]


@pytest.fixture
def recorded(app, tiny, frames):
    """The command that runs the tiny bundle on three frames."""
    return ["run", tiny, "--min-score", 0, *app.record(frames)]
