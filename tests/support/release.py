"""Runs code with the package as it was released, which git history has."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parent.parent.parent
#: The commit of each stored format.
FORMATS = {1: "d4b201b"}


class Release:
    def __init__(self, commit, folder):
        self.folder = folder
        archive = subprocess.run(
            ["git", "archive", commit, "bridge"], cwd=ROOT, capture_output=True
        )
        assert archive.returncode == 0, f"This needs the whole git history: {archive.stderr}"
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")

    def run(self, rig, code):
        """The code finds `messenger`, loaded from the rig's configuration."""
        opening = f"""
            import bridge
            from bridge.stamps import *
            from bridge.testing.probe import Probe
            assert bridge.__file__.startswith({str(self.folder)!r})
            messenger = bridge.Messenger.from_yaml({str(rig.config)!r})
        """
        finished = subprocess.run(
            [sys.executable, "-c", dedent(opening) + dedent(code)],
            cwd=rig.folder,
            env=os.environ | {"PYTHONPATH": f"{self.folder}{os.pathsep}{ROOT}"},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr
