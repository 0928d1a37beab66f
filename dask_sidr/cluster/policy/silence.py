"""Which workers have stopped answering. Plain data, like the policy.

A frozen worker cannot be told from one whose task holds the GIL. So a silent worker is never
removed: it is only done without, until it is heard again.
"""

from collections.abc import Mapping

# A longer gap between two looks means that the scheduler itself was not listening.
MAX_STEP_SECONDS = 0.5


class Silence:
    """Tracks heartbeats. ``silent`` has the workers that have not been heard for too long.

    ``bypassed`` has those of them whose work has been given to others.
    """

    def __init__(self) -> None:
        """Start with no heartbeats and no silent workers."""
        self.silent: set[str] = set()
        self.bypassed: set[str] = set()
        self._heartbeats: Mapping[str, float] = {}
        self._seconds: dict[str, float] = {}
        self._looked = 0.0
        self._longest_survived = 0.0

    def look(self, heartbeats: Mapping[str, float], now: float, limit: float) -> None:
        """Update ``silent``, the set of workers with no new heartbeat for ``limit`` seconds.

        ``heartbeats`` has the time of each worker's last one. The limit rises to twice the longest
        silence from which a worker has come back after its work was given to others.
        """
        step, self._looked = min(now - self._looked, MAX_STEP_SECONDS), now
        heard = {name for name, at in heartbeats.items() if at != self._heartbeats.get(name)}
        # A task that holds the GIL would silence each worker in turn, and never be waited for.
        for name in heard & self.bypassed:
            self._longest_survived = max(self._longest_survived, self._seconds[name])
        self._heartbeats = heartbeats
        self._seconds = {
            name: 0.0 if name in heard else self._seconds[name] + step for name in heartbeats
        }
        limit = max(limit, 2 * self._longest_survived)
        self.silent = {name for name, seconds in self._seconds.items() if seconds > limit}
        self.bypassed &= self.silent

    def forget_survivals(self) -> None:
        """Reset how long a worker may go without a heartbeat before it counts as silent.

        That limit rises whenever a worker that was given up comes back after a long silence.
        """
        self._longest_survived = 0.0
