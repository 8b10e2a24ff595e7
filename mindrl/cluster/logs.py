"""The ranks' logs in the run's folder. The driver alone writes them, so the nodes need no shared storage."""

import logging
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Protocol

from checkpoint_convert.written import naming
from mindrl.cluster.interface import remove_tree
from mindrl.config.schema import Recipe
from mindrl.config.secrets import Secrets
from mindrl.reporting.spool import OWN_OUTPUT

log = logging.getLogger("mindrl")
_SECONDS_BETWEEN_READS = 1.0
# A process that a worker has left behind may never stop writing.
_MOST_LAST_READS = 64


class Reader(Protocol):
    """A node's `SpoolReader`, or a handle on it."""

    def read(self, to_the_end: bool) -> list[tuple[Path, str, str]]:
        """The output since the last read, as (spool, name of the log, text). `to_the_end` includes unfinished lines."""

    def close(self) -> None:
        """Remove the spools."""


class LoggedRank(NamedTuple):
    """The rank that writes a spool. Its roles and rank name its log, and the rest go in the log's heading."""

    roles: Sequence[str]
    rank: int
    host: str
    process_id: int


class WorkerLogs:
    """Writes a log for each rank, with the recipe's secrets hidden.

    Until `folder` is set the logs go to a temporary one, which stays only if a failure's message has named it.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.secrets = recipe, Secrets(recipe)
        self.folder: Path | None = None
        self.claim: Callable[[Path], object] | None = None
        self.temporary: Path | None = None
        self.is_named = False
        self.has_warned = False
        self.begun: set[Path] = set()

    def _folder(self) -> Path:
        if not self.folder:
            self.folder = self.temporary = Path(tempfile.mkdtemp(prefix="mindrl-worker-logs-"))
        return self.folder

    def _path(self, roles: Sequence[str], rank: int, name: str) -> Path:
        suffix = ".log" if name == OWN_OUTPUT else f".{name}.log"
        return self._folder() / "+".join(roles) / f"rank_{rank}{suffix}"

    def for_failure(self, roles: Sequence[str], rank: int, name: str | None = None) -> Path:
        """The path of a rank's log, or of the log of the server `name` that it launched, for an error's message."""
        self.is_named = True
        return self._path(roles, rank, name or OWN_OUTPUT)

    def _append(self, source: LoggedRank, name: str, text: str) -> None:
        path = self._path(source.roles, source.rank, name)
        if path not in self.begun:
            where = f"rank {source.rank} is process {source.process_id} on {source.host}"
            text = f"=== {datetime.now():%Y-%m-%d %H:%M:%S}: {where} ===\n{text}"
        try:
            if self.claim and path not in self.begun:
                self.claim(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            with naming(path), open(path, "a", encoding="utf-8") as file:
                file.write(self.secrets.hidden(text))
            self.begun.add(path)
        except OSError as error:
            if not self.has_warned:
                log.warning("the workers' logs will be incomplete: %s", error)
            self.has_warned = True

    @contextmanager
    def following(self, reader: Reader, ranks: Mapping[Path, LoggedRank]) -> Iterator[None]:
        """Copy from one node's spools during the block, and the rest of them after it."""
        self._folder()
        ended = threading.Event()

        def copy(to_the_end: bool) -> bool:
            found = reader.read(to_the_end)
            for spool, name, text in found:
                self._append(ranks[spool], name, text)
            return bool(found)

        def follow() -> None:
            copy(False)
            while not ended.wait(_SECONDS_BETWEEN_READS):
                copy(False)

        thread = threading.Thread(target=follow, name="worker logs", daemon=True)
        thread.start()
        with closing(reader):
            try:
                yield
            finally:
                ended.set()
                thread.join()
                for _ in range(_MOST_LAST_READS):
                    if not copy(True):
                        break

    def begin(self, source: LoggedRank) -> None:
        """Write the heading of a rank's log, so that the log exists even if the rank dies without a word."""
        self.begun.discard(self._path(source.roles, source.rank, OWN_OUTPUT))  # it may replace one that has died
        self._append(source, OWN_OUTPUT, "")

    def close(self) -> None:
        """Remove the temporary folder, unless an error has pointed the user to it."""
        if self.temporary and not self.is_named:
            remove_tree(self.temporary)
