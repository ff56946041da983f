from pathlib import Path
from typing import Annotated

import typer

from fastbev.cli import streaming


@streaming.unwinding_when_killed()
def sample_bag(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The ROS 1 bag to write.")
    ] = Path("drive.bag"),
    frames: Annotated[int, typer.Option(min=1, max=100_000, help="How many, at 15 a second.")] = 60,
) -> None:
    """Write the tutorial's bag: a simulated car with four fisheyes and a slightly wrong tf."""
    from fastbev.data.bags.sample import write_sample

    write_sample(output, frames)
    print(f"wrote {output}: {frames} simulated frames of 4 cameras, with tf and odometry")
