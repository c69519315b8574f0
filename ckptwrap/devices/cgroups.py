"""The limits on host memory that a container or a scheduler such as Slurm sets for this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

MEMBERSHIPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By controller: its folder, and the files of its limit and its usage. Version 2 has one hierarchy, without a name.
_HIERARCHIES = {
    "": ("", "memory.max", "memory.current"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


class Cgroup(NamedTuple):
    """A group of processes that share a limit."""

    limit_bytes: int
    free_bytes: int  # with the cached files that the kernel would drop first


def limited_cgroups() -> Iterator[Cgroup]:
    """This process's cgroups and their ancestors that have a limit. Slurm sets it on the job, not the task."""
    own = _own_paths()
    for controller, (folder, limit, usage) in _HIERARCHIES.items():
        path = own.get(controller, PurePosixPath())
        for group in (MOUNT / folder / each for each in (path, *path.parents)):
            try:
                nbytes = int((group / limit).read_text())
            except (OSError, ValueError):  # a container sees its own group at the root, and "max" is no limit
                continue
            yield Cgroup(nbytes, max(nbytes - _used_bytes(group, usage), 0))


def _own_paths() -> dict[str, PurePosixPath]:
    """The path of this process's cgroup for each controller, below the root of its hierarchy."""
    try:
        entries = [line.split(":", 2) for line in MEMBERSHIPS.read_text().splitlines()]
    except OSError:  # not Linux
        return {}
    return {
        controller: PurePosixPath(path.lstrip("/"))
        for _, controllers, path in entries
        for controller in controllers.split(",")
        if ".." not in path.split("/")  # outside this process's namespace
    }


def _used_bytes(group: Path, usage: str) -> int:
    used = 0
    try:
        used = int((group / usage).read_text())
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # a sandboxed kernel may give the limit alone
        return used
    return used - int(counts.get("total_inactive_file", counts.get("inactive_file", 0)))
