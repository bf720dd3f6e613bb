"""Dock snapshots: a JSON manifest, and a safetensors file with one flat tensor per column."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rl_core.dock.manifest import Manifest, capture, restore, unpin
from rl_core.dock.service import LedgerClient
from rl_core.dock.storage import Storage, column_type, gather
from rl_core.dock.terms import DockError

MANIFEST = "dock.json"
VALUES = "dock.safetensors"


def save_snapshot(ledger: LedgerClient, storage: Storage, folder: Path) -> None:
    manifest, cells, keys = ledger.call(capture)
    try:
        chunks = storage.get(keys)
    finally:
        ledger.call(unpin, keys)
    folder.mkdir(parents=True, exist_ok=True)
    values = {name: gather(name, None, pieces, chunks).values for name, pieces in cells.items()}
    (folder / MANIFEST).unlink(missing_ok=True)  # an old manifest must never be paired with new values
    save_file(values, folder / VALUES)
    (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")


def load_snapshot(ledger: LedgerClient, storage: Storage, folder: Path) -> None:
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise DockError(f"cannot read {folder / MANIFEST}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        reason = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise DockError(f"{folder / MANIFEST} is not a dock snapshot of format 1: {reason}") from error
    try:
        values = load_file(folder / VALUES)
    except (OSError, SafetensorError) as error:
        raise DockError(f"cannot read {folder / VALUES}: {error}") from error
    lengths = {name: (sum(cell.length for cell in saved.cells),) for name, saved in manifest.columns.items()}
    if lengths != {name: tuple(tensor.shape[:1]) for name, tensor in values.items()}:
        raise DockError(f"{folder / VALUES} does not hold the cells that {MANIFEST} lists")
    kinds = {name: column_type(values[name], saved.shared) for name, saved in manifest.columns.items()}
    chunk = storage.put(values) if values else None
    ledger.call(restore, manifest, kinds, chunk, chunk=chunk)
