"""What every command shares: errors become short messages and exit statuses."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence

from ppo_jax.errors import TrainingError, UsageError

Main = Callable[[Sequence[str] | None], int]


def command(main: Main) -> Callable[..., int]:
    """Decorates a `main(argv) -> exit status`."""

    @functools.wraps(main)
    def guarded(argv: Sequence[str] | None = None) -> int:
        try:
            return main(argv)
        except (UsageError, TrainingError) as error:
            logging.getLogger("ppo_jax").debug("the command failed", exc_info=True)
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            return 130

    return guarded
