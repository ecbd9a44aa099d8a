"""Marks for tests that need more of the host than a user has."""

import os
import subprocess

import pytest

CAN_MOUNT = subprocess.run("unshare -m mount -t tmpfs none /dev/shm", shell=True).returncode == 0
# Root can mount, so in CI a test that cannot is a failure and not an unseen skip.
IS_ROOT_IN_CI = os.environ.get("CI") == "true" and os.geteuid() == 0
needs_mounts = pytest.mark.skipif(
    not (CAN_MOUNT or IS_ROOT_IN_CI), reason="it needs a mount namespace of its own"
)
