"""The files through which other processes stop a worker, and learn how it is."""

import secrets
from pathlib import Path

from bridge.errors import ConfigError

_STOP_FILE = "stop-workers"


def request_stop(runtime_dir: Path) -> None:
    """Ask the workers that are running now to stop. Later ones are not affected."""
    runtime_dir.mkdir(parents=True, exist_ok=True)
    draft = runtime_dir / f"{_STOP_FILE}.{secrets.token_hex(8)}"
    draft.write_text(draft.name)
    draft.replace(runtime_dir / _STOP_FILE)


def latest_stop_request(runtime_dir: Path) -> bytes | None:
    try:
        return (runtime_dir / _STOP_FILE).read_bytes()
    except OSError:
        return None


def write_health(folder: Path, *, is_ready: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "alive").touch()
        if is_ready:
            (folder / "ready").touch()
        else:
            (folder / "ready").unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot keep health files in {folder}: {error.strerror}.") from None
