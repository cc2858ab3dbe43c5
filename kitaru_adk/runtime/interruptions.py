"""The ways in which the runtime stops a flow body.

They are not `Exception`s, so they pass through the user's handlers and ADK's. The attempt also remembers them,
so one that is swallowed all the same still decides how the attempt ends.
"""

from kitaru_adk.errors import KitaruError


class Interruption(BaseException):
    pass


class Parked(Interruption):
    """A wait has no answer yet."""


class Cancelled(Interruption):
    """Someone cancelled the execution."""


class DryRunOver(Interruption):
    """A dry run has come to something that would really happen. The argument says what."""


class Halted(Interruption):
    def __init__(self, error: KitaruError) -> None:
        super().__init__(str(error))
        self.error = error


class Refused(Halted):
    """Going on would be wrong, so the execution fails."""


class Abandoned(Halted):
    """This attempt cannot go on. The execution stays as it is, for another."""
