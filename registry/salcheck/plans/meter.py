"""The time that a plan has used, over all the runs that worked on it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, ValidationError

from salcheck.errors import BudgetSpent, SalcheckError
from salcheck.inputs.plan_tables import Budget
from salcheck.saving import write_atomically

# A run that is killed goes unrecorded for no longer than this.
SAVE_SECONDS = 2.0


class Ledger(BaseModel):
    """`runs` are an ablation's trainings; `finished` is the hash of a suite that was completed."""

    began: AwareDatetime
    seconds: float = 0.0
    runs: list[dict[str, Any]] = []
    finished: str | None = None


def read_ledger(path: Path) -> Ledger:
    """An empty one if there is none."""
    try:
        return Ledger.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return Ledger(began=datetime.now(UTC))
    except ValidationError:
        raise SalcheckError(
            f"{path} is damaged, so the budget used is unknown. Choose another folder."
        ) from None


class Meter:
    """Counts from its creation. Without a path, it counts for this process alone."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.ledger = budget, Ledger(began=datetime.now(UTC))
        self._zero = time.monotonic()
        self._path: Path | None = None
        self._saving = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._zero

    @property
    def deadline(self) -> float:
        return self._zero + 60 * self.budget.minutes

    def resume(self, path: Path) -> None:
        """Add what earlier runs used, and keep the account in this file."""
        if path.exists():
            self.ledger = read_ledger(path)
            self._zero -= self.ledger.seconds
        self._path = path

    def check(self) -> None:
        if time.monotonic() > self.deadline:
            raise BudgetSpent("the time budget is spent.")

    def save(self) -> None:
        with self._saving:
            if self._path:
                self.ledger.seconds = self.seconds
                write_atomically(self._path, self.ledger.model_dump_json().encode())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the account up to date, however the block ends."""
        ended = threading.Event()

        def keep_saving() -> None:
            while not ended.wait(SAVE_SECONDS):
                with suppress(OSError):  # The run's own saving reports a full disk.
                    self.save()

        threading.Thread(target=keep_saving, daemon=True).start()
        try:
            yield
        except BudgetSpent as error:
            runs = f", {self.budget.runs} runs" if self.budget.runs else ""
            kept = "Finished work is saved" if self._path else "Without `out`, nothing is saved"
            raise BudgetSpent(
                f"{error} No decision is made from a part of the results. {kept}. To go on, raise"
                f" plan.budget ({self.budget.minutes:g} minutes{runs}), which is a deviation from"
                " a locked plan."
            ) from None
        finally:
            ended.set()
            with suppress(OSError):
                self.save()
