"""The processes that share a job, on one machine or several."""

from datetime import timedelta

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies.ddp import DDPStrategy

from fastbev.errors import Error
from fastbev.train.sources import torch_device

_LONGEST_WAIT = timedelta(days=7)  # a process that labels may have far longer drives than another


def launcher(device: str, devices: int = 1, nodes: int = 1) -> Fabric:
    """Its `launch` starts the other processes, by running this program's command line again."""
    if torch_device(device).type == "cuda" and devices > torch.cuda.device_count():
        raise Error(f"{devices} devices were asked for, but there are {torch.cuda.device_count()}")
    if devices * nodes == 1:
        return Fabric(accelerator=device, devices=1)
    strategy = DDPStrategy(timeout=_LONGEST_WAIT)
    return Fabric(accelerator=device, devices=devices, num_nodes=nodes, strategy=strategy)
