"""Atomic updates of many files in a directory: a killed process never leaves a mixture of old and new files."""

import shutil
from pathlib import Path

from data_prep.utils.storage import read_json, write_json


class Transaction:
    """Moves and deletions under ``root``. They are journalled first, so `finish_changes` can resume them.

    Args:
        root: The directory that contains all paths.
        directory: The directory for new files and the journal until `apply_changes`.
    """

    def __init__(self, root: Path, directory: Path) -> None:
        self._root, self._directory = root, directory
        self._journal = directory / "journal.json"
        self._moves: dict[Path, Path] = {}
        self._deletions: list[Path] = []

    def add_file(self, destination: Path) -> Path:
        """Return the path to write the new content of ``destination`` to."""
        source = self._directory / "files" / destination.relative_to(self._root)
        source.parent.mkdir(parents=True, exist_ok=True)
        self.schedule_move(source, destination)
        return source

    def schedule_move(self, source: Path, destination: Path) -> None:
        """Replaces an earlier move to ``destination``, and overrides its deletion."""
        self._moves[destination] = source

    def schedule_deletion(self, path: Path) -> None:
        self._deletions.append(path)

    def apply_changes(self, index_file: Path) -> None:
        """Commit the transaction. ``index_file`` must be the last destination added, and is absent until the end."""

        def get_relative_path(path: Path) -> str:
            return path.relative_to(self._root).as_posix()

        journal = {
            "index_file": get_relative_path(index_file),
            "deletions": [get_relative_path(path) for path in self._deletions if path not in self._moves],
            "moves": [
                [get_relative_path(source), get_relative_path(destination)]
                for destination, source in self._moves.items()
            ],
        }
        write_json(self._journal, journal)
        self.finish_changes()

    def finish_changes(self) -> None:
        """Complete a journalled transaction, and discard any other. Each step is idempotent."""
        if self._journal.exists():
            journal = read_json(self._journal)
            moves = [(self._root / source, self._root / destination) for source, destination in journal["moves"]]
            if moves := [(source, destination) for source, destination in moves if source.exists()]:
                for name in (journal["index_file"], *journal["deletions"]):
                    delete_path(self._root / name)
            for source, destination in moves:
                if source.is_dir():
                    delete_path(destination)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, destination)
        delete_path(self._directory)


def delete_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
