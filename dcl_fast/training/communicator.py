"""The Trainer's Communicator, and the settings of an exchange."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dcl_fast.exchange.beta import Beta, GivenBeta, check_extrapolation
from dcl_fast.exchange.communicator import Communicator
from dcl_fast.exchange.engine import Engine
from dcl_fast.exchange.options import check_int
from dcl_fast.exchange.writes import Writes
from dcl_fast.population.members import MemberSet

PAPER_BETA = 0.1


class ExchangeConfig(NamedTuple):
    beta: GivenBeta
    every: int
    extrapolate: bool

    @classmethod
    def from_arguments(
        cls,
        beta: GivenBeta | None = None,
        every: int | None = None,
        extrapolate: bool | None = None,
    ) -> "ExchangeConfig":
        """Missing values are those of loose coupling, or with `extrapolate` of tight coupling."""
        defaults = TIGHT if extrapolate else LOOSE
        return cls(
            defaults.beta if beta is None else beta,
            defaults.every if every is None else every,
            False if extrapolate is None else extrapolate,
        )

    def validate(self, weighting: str) -> None:
        beta = Beta(self.beta)
        check_int("every", self.every, 1)
        if self.extrapolate:
            check_extrapolation(beta, weighting)

    def __str__(self) -> str:
        if callable(self.beta):
            beta = "from a function"
        else:
            value = Beta(self.beta).describe()
            beta = f"{value:g}" if isinstance(value, float) else "by member"
        return f"beta {beta}, every {self.every}{', extrapolated' if self.extrapolate else ''}"


LOOSE, TIGHT = ExchangeConfig(PAPER_BETA, 10, False), ExchangeConfig(1.0, 2, True)


class TrainerCommunicator(Communicator):
    """It leaves out the members that the divergence detector has masked.

    Setting beta, every or extrapolate ends automatic coupling, as passing one to the Trainer does.
    """

    is_automatic = False

    def __init__(self, members: MemberSet, config: ExchangeConfig, **options: Any) -> None:
        self._excluded, self._diverged_mask = members.exchange_mask, members.diverged_mask
        super().__init__(members.models, **config._asdict(), **options)

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_automatic and name in ExchangeConfig._fields:
            self.set_config(ExchangeConfig.from_arguments(**{name: value}))
            self.is_automatic = False
        else:
            super().__setattr__(name, value)

    @property
    def config(self) -> ExchangeConfig:
        return ExchangeConfig(**self.blend_options())

    def set_config(self, config: ExchangeConfig) -> None:
        config.validate(self.weighting)
        self._take(Beta(config.beta))
        super().__setattr__("every", config.every)
        super().__setattr__("extrapolate", config.extrapolate)

    @property
    def distance(self) -> float:
        return self._current().distance(self._diverged_mask)

    @property
    def layers(self) -> Sequence[Sequence[Tensor]]:
        """For each exchanged layer, the members' tensors, as of the last plan."""
        return (self._engine or self._current()).layout.sources

    @property
    def steps_until_exchange(self) -> int:
        return self._every - self._steps % self._every

    @property
    def is_idle(self) -> bool:
        """Whether an exchange is known to write nothing. All ranks give the same answer."""
        return self._beta.is_always(0) and self._distributed.group is None

    def advance(self, step_count: int, checks_addresses: bool) -> bool:
        """Count steps, of which only the last may be due an exchange, and return whether it was.

        Without `checks_addresses`, the host's work does not grow with the number of members. That
        is safe only if no code that could reallocate a parameter has run since the last exchange.
        """
        self._steps += step_count - 1
        self._watched = checks_addresses
        try:
            return self.step()
        finally:
            self._watched = True

    def _plan(self) -> Engine:
        engine = super()._plan()
        self._writes = Writes(())  # CouplingController knows when user code runs
        return engine
