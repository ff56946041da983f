"""One file for each family of workloads. The runner collects every file's `WORKLOADS`."""
