"""Threads, forks, and the kernel sets that the environment selects."""

import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ops.support import lopsided_case, run_python

import fastbev

KERNEL_SETS = {"x86_64": ["baseline", "avx2", "avx512"], "aarch64": ["baseline", "neon"]}


@pytest.mark.parametrize("kernels", KERNEL_SETS.get(platform.machine(), ["baseline"]))
def test_every_cpu_kernel_set(kernels):
    script = """
        import ctypes, itertools, os, sys
        import fastbev

        name = ctypes.CDLL(str(fastbev.library_path())).fastbev_cpu_kernels
        name.restype = ctypes.c_char_p
        print(name().decode())
        if name().decode() != os.environ["FASTBEV_CPU"]:
            sys.exit()

        from ops import test_pitfalls
        from ops.support import COMMON_LAYOUTS, DTYPES, SAMPLINGS, Case
        from rigs import Grid, lopsided_rig

        grid = Grid((-7.3, 13.4), (-6.1, 9.2), 0.9, (0, 0.8))
        pairs = [*itertools.product(COMMON_LAYOUTS, repeat=2), ("misaligned channels-last",) * 2]
        for sampling in SAMPLINGS:
            case = Case(lopsided_rig(), grid, (9, 14), sampling, "blend")
            for dtype, channels, pair in itertools.product(DTYPES, (3, 16, 81), pairs):
                print(sampling, dtype, channels, pair, file=sys.stderr)
                case.exercise(case.features(channels, dtype, batch=1), "cpu", *pair)
        for layout in COMMON_LAYOUTS:
            test_pitfalls.test_uint8_rounds_ties_to_even("cpu", layout)
            test_pitfalls.test_a_constant_map_gives_that_constant("cpu", "blend", layout)
            test_pitfalls.test_nan_far_from_every_sample_stays_out("cpu", "bilinear", layout)
    """
    used = run_python(script, FASTBEV_CPU=kernels)
    sets = KERNEL_SETS.get(platform.machine(), ["baseline"])
    assert sets.index(used) <= sets.index(kernels)
    if used != kernels:
        pytest.skip(f"this processor lacks {kernels}")


def test_the_bits_do_not_depend_on_the_number_of_threads():
    script = """
        import hashlib
        import torch
        import fastbev
        from ops.support import Case, laid_out
        from rigs import Grid, lopsided_rig

        case = Case(lopsided_rig(), Grid((-7, 14), (-6, 9), 0.1), (40, 60), overlap="blend")
        for layout in ("planar", "channels-last"):
            features = laid_out(case.features(24), layout, "cpu").detach().requires_grad_()
            bev = fastbev.project(features, case.plan)
            for result in (bev, *torch.autograd.grad(bev, features, bev)):
                print(hashlib.sha256(result.detach().numpy().tobytes()).hexdigest())
    """
    assert run_python(script, FASTBEV_THREADS="1") == run_python(script, FASTBEV_THREADS="7")


def test_threads_share_a_plan_from_its_first_use(device):
    case = lopsided_case(feature_shape=(15, 31))
    plan, start = case.plan, threading.Barrier(6, timeout=60)
    inputs = [case.features(16, seed=seed).to(device).requires_grad_() for seed in range(6)]
    gradient = case.gradient(inputs[0]).to(device)

    def work(features):
        start.wait()
        runs = []
        for _ in range(8):
            bev = fastbev.project(features, plan)
            runs.append((bev, torch.autograd.grad(bev, features, gradient)[0]))
        return runs

    with ThreadPoolExecutor(6) as pool:
        for features, runs in zip(inputs, pool.map(work, inputs), strict=True):
            case.check(runs[0][0], features)
            case.check_backward(runs[0][1], gradient)
            assert all(all(map(torch.equal, runs[0], run)) for run in runs)


def test_the_thread_pool_survives_a_fork_in_the_middle_of_its_work():
    script = """
        import os, signal, threading
        import numpy as np
        import fastbev
        from rigs import Grid, lopsided_rig

        rig, grid = lopsided_rig(), Grid((-7, 14), (-6, 9), 0.1)
        plan = fastbev.Plan.build(rig, grid, (40, 60))
        features = np.random.default_rng(0).random((1, 5, 32, 40, 60), np.float32)
        expected, done = fastbev.project(features, plan), threading.Event()

        def keep_busy():
            while not done.is_set():
                fastbev.project(features, plan)

        busy = threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(8):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                plans = plan, fastbev.Plan.build(rig, grid, (40, 60))
                os._exit(any((fastbev.project(features, p) != expected).any() for p in plans))
            print(os.waitpid(child, 0)[1], flush=True)
        done.set()
        busy.join()
    """
    assert run_python(script, FASTBEV_THREADS="4").split() == ["0"] * 8
