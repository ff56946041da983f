import io
import json
import os
import re
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny_model

CONDITIONS = ["steady", "cold", "worst", "load", "all"]
FAIL, NO_EVIDENCE = 1, 3
ROOMY = ["--bev-ms", 1e5, "--frame-ms", 1e5]
BRIEF = ["--only", "steady", "--frames", 2]


def read(app):
    folder = app.folder
    return json.loads((folder / "report.json").read_text()), (folder / "report.md").read_text()


def report(app, *arguments, status=NO_EVIDENCE, limits=ROOMY):
    done = app("report", *arguments, *limits)
    assert done.returncode == status, done.stdout + done.stderr
    return read(app)


def rewritten(path, change):
    """`change` takes the manifest and the entries, and edits either."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries["manifest.json"])
    change(manifest, entries)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (entries | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return path


@pytest.fixture
def reusing(app):
    path = app.folder / "reusing.bev"
    path.write_bytes(tiny_model.reusing_bundle_bytes())
    return path


@pytest.mark.parametrize("provider", ["cpu", "replay"])
def test_every_condition_is_what_it_says(app, reusing, provider):
    found, text = report(app, reusing, "--provider", provider, "--frames", 6)
    assert list(found["conditions"]) == CONDITIONS
    for name, phase in found["conditions"].items():
        assert phase["frames"] == phase["frames_with_history"] == 6
        for times in (*phase["stages"].values(), phase["bev_generation"], phase["frame"]):
            assert 0 <= times["median_ms"] <= times["p999_ms"] <= times["max_ms"]
        assert phase["stages"]["project"]["max_ms"] < phase["bev_generation"]["max_ms"]
        assert phase["bev_generation"]["max_ms"] < phase["frame"]["max_ms"]
        assert (phase["host_sweep_bytes"] > 0) == (name in ("cold", "all"))
        assert (phase["host_load_gb_s"] > 0) == (name in ("load", "all"))
        assert (phase["tiles"]["min"] == found["tile_count"] == 24) == (name in ("worst", "all"))
    assert found["conditions"]["worst"]["boxes"]["min"] == found["max_boxes"] == 20
    stages = ["preprocess", "recall", "rays", "geometry", "image", "splat", "project"]
    assert found["bev_stages"] == stages
    worst = max(phase["bev_generation"]["max_ms"] for phase in found["conditions"].values())
    assert found["bev_generation"]["max_ms"] == worst
    assert (found["frame"] is None) == (provider == "replay") != found["networks_run"]
    assert found["memory"]["peak_host_mib"] * 2**20 > found["memory"]["arena_bytes"] > 0
    assert found["memory"]["peak_device_mib"] is None
    assert found["verdict"] == "no evidence"
    assert len(found["no_evidence"]) == 1
    assert "NO EVIDENCE" in text
    assert "PASS" not in text
    assert "a measured worst case, not a proven bound" in text


@pytest.mark.parametrize(("limit", "named"), [("--bev-ms", "BEV gen"), ("--frame-ms", "A frame")])
def test_a_maximum_past_its_limit_fails(app, tiny, limit, named):
    other = ({"--bev-ms", "--frame-ms"} - {limit}).pop()
    found, text = report(app, tiny, *BRIEF, status=FAIL, limits=[limit, 1e-3, other, 1e5])
    assert [each.startswith(named) for each in found["failures"]] == [True]
    assert "in the condition steady, past 0.001 ms" in found["failures"][0]
    assert "**FAIL" in text


@pytest.mark.parametrize(("provider", "tensor"), [("cpu", "maps"), ("replay", "images")])
def test_wrong_results_fail_and_lower_the_psnr(app, tiny, provider, tensor):
    def psnr(found):
        return next(each["psnr_db"] for each in found["accuracy"] if each["tensor"] == tensor)

    def spoil(scale):
        def change(manifest, entries):
            name = manifest["verification"]["frames"][0]["sketches"][tensor]
            entries[name] = (np.frombuffer(entries[name], "<f4") * np.float32(scale)).tobytes()

        tiny.write_bytes(tiny_model.bundle_bytes())
        rewritten(tiny, change)
        return report(app, tiny, "--provider", provider, *BRIEF, status=FAIL)[0]

    assert psnr(report(app, tiny, "--provider", provider, *BRIEF)[0]) > 80
    slightly, badly = spoil(1.1), spoil(2)
    assert slightly["failures"][0].startswith("The results are wrong")
    assert psnr(slightly) - psnr(badly) == pytest.approx(20, abs=0.1)
    assert psnr(badly) < 30


def test_results_that_cannot_be_checked_are_no_evidence(app, tiny):
    rewritten(tiny, lambda manifest, _: manifest.pop("verification"))
    assert "no reference frames" in report(app, tiny, *BRIEF)[0]["no_evidence"][-1]


def test_an_input_that_was_not_the_worst_is_no_evidence(app, tiny):
    def more_boxes_than_fit(manifest, _):
        (stage,) = (each for each in manifest["stages"] if each["kind"] == "decode")
        stage["max_boxes"] = 1000
        del manifest["verification"]

    found, _ = report(app, rewritten(tiny, more_boxes_than_fit), "--only", "worst", "--frames", 6)
    assert "not the worst input" in found["no_evidence"][0]


@pytest.mark.parametrize("name", ["bgrx", "nv21", "uyvy"])
def test_formats_and_sizes(app, tiny, name):
    options = ["--format", name, "--size", "320x180", "--moving-cameras"]
    found, _ = report(app, tiny, "--provider", "replay", *BRIEF, *options)
    assert found["system"]["images"].startswith(f"2 x 320x180 {name}, on the host, with new")


def test_an_interrupt_keeps_what_was_measured(app, tiny):
    process = app.start("report", tiny, "--provider", "replay", "--frames", 10**7, *ROOMY)
    assert re.match(r"steady: \d+%, about \d+:\d\d:\d\d left", process.stderr.readline())
    for _ in range(3):  # `timeout` sends it to the program, and again to its group
        process.send_signal(signal.SIGINT)
        time.sleep(0.001)
    assert app.finish(process).returncode == NO_EVIDENCE
    found, _ = read(app)
    assert found["no_evidence"][0] == "The run was interrupted."
    assert 0 < found["conditions"]["steady"]["frames"] < 10**7


def test_an_interrupt_before_any_frame_keeps_the_earlier_report(app, tiny):
    earlier = report(app, tiny, *BRIEF)
    process = app.start("report", Path(__file__).parents[2] / "src/fastbev/demo/model.bev")
    status = Path(f"/proc/{process.pid}/status")
    while (
        not int(re.search(r"SigCgt:\s*(\w+)", status.read_text())[1], 16) >> signal.SIGINT - 1 & 1
    ):
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(signal.SIGINT)
    done = app.finish(process)
    assert (done.returncode, "nothing was written" in done.stdout) == (NO_EVIDENCE, True)
    assert read(app) == earlier


def test_the_sweep_is_twice_the_caches(app, tiny):
    caches = Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cache")
    total = sum(int(size.read_text().rstrip("K\n")) for size in caches.glob("index*/size")) * 1024
    found, _ = report(app, tiny, "--provider", "replay", "--only", "cold", "--frames", 1)
    assert found["conditions"]["cold"]["host_sweep_bytes"] >= max(2 * total, 32 * 2**20)


def test_any_path_stays_text(app, tiny):
    name = os.fsdecode(b'_a_ b_c|"\\\n\xc3\xa9\xff\xed\xa0\x80.bev')
    tiny.rename(app.folder / name)
    found, text = report(app, name, "--provider", "replay", *BRIEF)
    end = "\u00e9" + 4 * "\ufffd" + ".bev"
    assert found["system"]["bundle"] == '_a_ b_c|"\\\n' + end
    assert rf'| Bundle | \_a\_ b_c\|"\\ {end} |' in text


def jetson(root, jetpack):
    """An AGX Orin with JetPack 5, or an Orin NX with JetPack 6."""
    gpu, zone = ("ga10b", "GPU-therm") if jetpack == 5 else ("gpu", "gpu-thermal")
    agx = [("VDD_GPU_SOC", 1000), ("VDD_CPU_CV", 300), ("VIN_SYS_5V0", 200)]
    rails = agx if jetpack == 5 else [("VDD_IN", 1500), ("VDD_CPU_GPU_CV", 700), ("VDD_SOC", 300)]
    files = {
        "sys/firmware/devicetree/base/model": "NVIDIA Orin | <b>\0",
        "etc/nv_tegra_release": f"# R3{jetpack} (release), REVISION: 4.1\n",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >\n",
        "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
        f"sys/class/devfreq/17000000.{gpu}/cur_freq": "918000000\n",
        f"sys/class/devfreq/17000000.{gpu}/device/load": "995\n",
        "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": "729600\n",
        "sys/devices/system/cpu/cpufreq/policy4/scaling_cur_freq": "1984000\n",
        "sys/class/thermal/thermal_zone0/type": zone.replace("G", "C").replace("g", "c") + "\n",
        "sys/class/thermal/thermal_zone0/temp": "-256000\n",
        "sys/class/thermal/thermal_zone1/type": zone + "\n",
        "sys/class/thermal/thermal_zone1/temp": "61500\n",
        "sys/class/thermal/cooling_device0/type": "pwm-fan\n",
        "sys/class/thermal/cooling_device0/cur_state": "2\n",
        "sys/class/thermal/cooling_device1/type": "gpu-throttle-alert\n",
        "sys/class/thermal/cooling_device1/cur_state": "0\n",
        "sys/class/hwmon/hwmon1/name": "ina3221\n",
        "sys/class/hwmon/hwmon2/name": "soctherm_oc\n",
        "sys/class/hwmon/hwmon2/oc3_event_cnt": "17\n",
    }
    for channel, (label, milliamperes) in enumerate(rails, 1):
        files[f"sys/class/hwmon/hwmon1/in{channel}_label"] = f"{label}\n"
        files[f"sys/class/hwmon/hwmon1/in{channel}_input"] = "12000\n"
        files[f"sys/class/hwmon/hwmon1/curr{channel}_input"] = f"{milliamperes}\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("jetpack", [5, 6])
def test_a_jetson_is_read_from_its_files(app, tiny, jetpack):
    found, text = report(app, tiny, *BRIEF, "--system-root", jetson(app.folder / "root", jetpack))
    assert found["system"]["power_mode"] == "nvpmodel 2, MODE_30W"
    assert found["system"]["jetson_linux"] == f"R3{jetpack} (release), REVISION: 4.1"
    assert found["system"]["board"] == "NVIDIA Orin | <b>"
    assert r"| Board | NVIDIA Orin \| \<b\> |" in text
    sensors = found["conditions"]["steady"]["sensors"]
    del sensors["host_memory_mib"]
    assert {name: each["mean"] for name, each in sensors.items() if each} == {
        "gpu_mhz": 918,
        "cpu_mhz": 1984,
        "watts": 18,
        "gpu_percent": 99.5,
        "gpu_celsius": 61.5,
        "throttled_percent": 0,
    }


@pytest.mark.parametrize(
    "file", ["thermal/cooling_device1/cur_state", "hwmon/hwmon2/oc3_event_cnt"]
)
def test_a_soak_shows_throttling(app, tiny, file):
    root = jetson(app.folder / "root", 6)
    options = ["--provider", "replay", "--soak", 3, "--system-root", root]
    process = app.start("report", tiny, *options, *BRIEF, *ROOMY)
    assert process.stderr.readline().startswith("soak: ")
    (root / "sys/class" / file).write_text("18\n")
    assert app.finish(process).returncode == NO_EVIDENCE
    found, text = read(app)
    assert sum(part["seconds"] for part in found["soak"]) >= 3
    assert max(part["sensors"]["throttled_percent"]["max"] for part in found["soak"]) == 100
    assert "% of samples**" in text


def test_what_cannot_be_read_is_not_zero(app, tiny):
    found, text = report(app, tiny, *BRIEF, "--system-root", app.folder)
    sensors = found["conditions"]["steady"]["sensors"]
    assert [name for name, each in sensors.items() if each] == ["host_memory_mib"]
    assert "| Watts | not available |" in text
    assert "| Throttled | not available |" in text


def test_only_an_earlier_report_is_replaced(app, tiny):
    report(app, tiny, *BRIEF)
    report(app, tiny, *BRIEF, "-o", "report.md")
    (app.folder / "report.json").write_text("mine")
    assert "not an earlier report" in app.refusal("report", tiny, status=2)
    assert (app.folder / "report.json").read_text() == "mine"
    assert "missing/report.md" in app.refusal("report", tiny, "-o", "missing/report")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["report", "--only", "hot"], "steady, cold"),
        (["report", "-o", "-"], "two files"),
        (["report", "--soak", "-1"], "--soak"),
        (["report", "--device-images"], "needs a GPU"),
        (["report", "--system-root", "missing"], "not a folder"),
        (["report", "--provider", "replay", "--cuda-graph"], "needs --device"),
        (["run", "--provider", "replay"], "cpu, cuda, tensorrt, got"),
    ],
)
def test_bad_options(app, tiny, words, named):
    assert named in app.refusal(words[0], tiny, *words[1:], status=2)
    assert not list(app.folder.glob("*report*"))


def test_only_a_full_run_passes(tmp_path, app):
    """The rules alone, since 20,000 sweeps of the caches would take minutes."""
    native = Path(__file__).parents[2] / "native"
    sources = [Path(__file__).with_name("verdicts.cpp"), native / "app/report/verdict.cpp"]
    folders = [f"-I{native / name}" for name in ("app", "include")]
    program = tmp_path / "verdicts"
    command = ["c++", "-std=c++17", *folders, *sources, native / "app/text.cpp", "-o", program]
    subprocess.run(command, check=True)
    lines = subprocess.run([program], check=True, capture_output=True, text=True).stdout
    assert dict(line.split(": ") for line in lines.splitlines()) == {
        "at the limits": "pass",
        "a frame too few": "no evidence",
        "a condition too few": "no evidence",
        "a box too few": "no evidence",
        "interrupted": "no evidence",
        "a slow frame": "fail",
        "a slow frame, replayed": "pass",
        "slow in the soak": "fail",
        "wrong": "fail",
    }
