"""The Communicator: an exchange that is planned once and run every few steps."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.beta import Beta, Betas, GivenBeta, check_extrapolation
from dcl_fast.exchange.distributed import GroupEngine, describe_rank
from dcl_fast.exchange.engine import Engine
from dcl_fast.exchange.members import Buffers, FlatMembers, Include, Member, Members, ModelMembers
from dcl_fast.exchange.options import BACKENDS, WEIGHTINGS, check_choice, check_int, check_seed
from dcl_fast.exchange.previous import Previous, Saved
from dcl_fast.exchange.writes import Writes

# Format 2 adds what extrapolation keeps. A state without that is still written as format 1.
STATE_FORMAT = 2
_NOTHING: Saved = {"previous": {}, "usual": {}}


class Communicator:
    """Blends K members toward their consensus on every `every`-th call of `step`.

    It never moves or re-points a parameter, and plans again by itself when one has been moved,
    replaced, frozen or unfrozen.

    Args:
        models: The members: modules (their trainable parameters) or mappings of names to tensors.
        beta: The share of the consensus that a member takes in: a number, one for each member, or
            a function of the steps so far that returns either. A function with a parameter named
            `member` is called for each member. May be set between exchanges.
        every: Steps from one exchange to the next. May be set between exchanges.
        weighting: "layer", "element" or "uniform".
        include: The layers to exchange: name patterns, or a predicate on the name. Default: all.
        group: A torch.distributed group whose ranks each hold some of the members. All of its
            ranks must make their Communicator, and exchange, together.
        extrapolate: Stretch the consensus's move since the last exchange to the length of the
            members' own moves. It needs beta 1, and keeps one model. May be set between exchanges.
        backend: "auto", "native" or "torch".
        seed: Keys the stochastic rounding of bfloat16 and float16 layers.
    """

    _watched = True  # other code may have had the members since the last exchange
    # A bool mask of the members that an exchange neither gathers nor writes. It is on the members'
    # device, and a plan keeps its address.
    _excluded: Tensor | None = None

    def __init__(
        self,
        models: Iterable[Member],
        beta: GivenBeta = 0.1,
        every: int = 10,
        weighting: str = "layer",
        include: Include = None,
        group: Any = None,
        *,
        extrapolate: bool = False,
        backend: str = "auto",
        seed: int = 0,
    ) -> None:
        members = partial(ModelMembers, models, include)
        self._start(members, beta, every, weighting, group, extrapolate, backend, seed)

    @classmethod
    def from_flat(
        cls,
        buffers: Buffers,
        sizes: Iterable[int],
        beta: GivenBeta = 0.1,
        every: int = 10,
        weighting: str = "layer",
        group: Any = None,
        *,
        extrapolate: bool = False,
        backend: str = "auto",
        seed: int = 0,
    ) -> "Communicator":
        """For a [K, N] tensor or K 1-D tensors, with layer lengths that sum to N."""
        self, members = cls.__new__(cls), partial(FlatMembers, buffers, sizes)
        self._start(members, beta, every, weighting, group, extrapolate, backend, seed)
        return self

    def _start(
        self,
        members: Callable[[], Members],
        beta: GivenBeta,
        every: int,
        weighting: str,
        group: Any,
        extrapolate: bool,
        backend: str,
        seed: int,
    ) -> None:
        def check() -> None:
            self._members = members()
            if group is not None:
                self._distributed.device = self._members.layout().device
            self._beta, self._every = Beta(beta), check_int("every", every, 1)
            self._weighting = check_choice("weighting", weighting, WEIGHTINGS)
            self._extrapolate = self._checked(extrapolate)
            self._backend, self._seed = check_choice("backend", backend, BACKENDS), check_seed(seed)

        self._distributed = DistributedContext(group)
        self._distributed.all_gather(check)
        self._steps = 0
        with torch.inference_mode(False):
            self._round = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._engine: Engine | None = None
        self._exchanged: Engine | None = None
        # A loaded state, for plans made before the next exchange.
        self._loaded: Saved | None = None
        self._plan()
        self._distributed.all_gather(lambda: self._take(self._beta))
        self._writes.mark(0)

    @property
    def beta(self) -> Betas:
        """A number, or a tuple for this process's members. Of a function, its value now."""
        return self._betas(self._beta, max(1, self._steps))

    @beta.setter
    def beta(self, value: GivenBeta) -> None:
        beta = Beta(value)
        if self._extrapolate:
            check_extrapolation(beta, self._weighting)
        self._take(beta)

    def _betas(self, beta: Beta, steps: int) -> Betas:
        engine = self._engine or self._current()
        if beta.is_function and engine.in_graph:
            raise RuntimeError(
                "a CUDA graph counts no steps, so its beta cannot be a function; set "
                "communicator.beta to the function's value between replays"
            )
        return beta.at(steps, engine.shard)

    def _take(self, beta: Beta) -> None:
        betas = self._betas(beta, max(1, self._steps))
        assert self._engine is not None
        self._engine.store_betas(betas)
        self._beta = beta

    @property
    def extrapolate(self) -> bool:
        return self._extrapolate

    @extrapolate.setter
    def extrapolate(self, value: bool) -> None:
        if self._checked(value) != self._extrapolate:
            if self._engine and self._engine.in_graph:
                raise RuntimeError("extrapolate cannot change once a CUDA graph holds an exchange")
            self._extrapolate = value
            self._restore(_NOTHING)

    def _checked(self, extrapolate: bool) -> bool:
        if not isinstance(extrapolate, bool):
            raise TypeError(f"extrapolate must be True or False, got {extrapolate!r}")
        if extrapolate:
            check_extrapolation(self._beta, self._weighting)
        return extrapolate

    @property
    def every(self) -> int:
        return self._every

    @every.setter
    def every(self, value: int) -> None:
        self._every = check_int("every", value, 1)

    def blend_options(self) -> dict[str, Any]:
        """The options that may be set between exchanges, as a constructor takes them."""
        return {"beta": self._beta.given, "every": self._every, "extrapolate": self._extrapolate}

    @property
    def weighting(self) -> str:
        return self._weighting

    @property
    def steps(self) -> int:
        """Calls of `step` so far."""
        return self._steps

    @property
    def alpha(self) -> Tensor | None:
        """[layers, K] shares of the last exchange, on the members' device (a copy).

        None before the first exchange, and for other weightings than "layer". With a group, the
        columns are this rank's members.
        """
        return self._exchanged.alpha() if self._exchanged else None

    @property
    def layer_names(self) -> list[str]:
        """The rows of `alpha`."""
        return list((self._exchanged or self._engine or self._current()).layout.names)

    @property
    def distance(self) -> float:
        """The members' root-mean-square distance from their plain mean, over their own size.

        0 for equal members, and near 1 for many unrelated ones. Diverged members are left out. It
        is measured now and waits for the device; with a group, every rank must read it.
        """
        return self._current().distance()

    def step(self) -> bool:
        """Counts one training step of all members; exchanges if due, and says whether it did."""
        if torch.compiler.is_compiling():
            return bool(torch.compiler.disable(self.step)())
        due = (self._steps + 1) % self._every == 0
        if due:
            self._exchange(self._steps + 1, stepped=True)
        self._steps += 1
        return due

    def exchange(self) -> None:
        """Exchanges now, on torch's current stream. It does not count as a step."""
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.exchange)()
        else:
            self._exchange(self._steps, stepped=False)

    def forget(self) -> None:
        """The next exchange does not extrapolate. Call it after changing the weights yourself."""
        self._loaded = self._loaded and {**self._loaded, "previous": {}}
        if previous := self._previous():
            previous.forget()

    def _exchange(self, steps: int, stepped: bool) -> None:
        engine = self._current()
        betas = self._betas(self._beta, steps)
        if betas == 0 and self._beta.is_function and isinstance(engine, GroupEngine):
            betas = (0.0,) * engine.layout.members  # other ranks may still need our sums
        if self._extrapolate and stepped and self._writes.edited(steps):
            self.forget()
        engine.exchange(betas, self._seed, engine.layout.tensors if self._watched else ())
        self._writes.mark(steps if self._extrapolate and stepped else None)
        self._exchanged, self._loaded = engine, None

    def _current(self) -> Engine:
        engine = self._engine
        holds = (
            engine is not None
            and (engine.state.previous is not None) == self._extrapolate
            and (not self._watched or self._watch.unchanged())
        )
        if isinstance(engine, GroupEngine):
            holds = engine.still_agreed(holds, self._settings())
        if engine is None or not holds:
            engine = self._plan()
            self._take(self._beta)
        return engine

    def _settings(self) -> dict[str, Any]:
        beta = self._beta.describe()
        return {
            "beta": "one for each member" if isinstance(beta, list) else beta,
            "every": self._every,
            "weighting": self._weighting,
            "extrapolate": self._extrapolate,
            "the step count": self._steps,
        }

    def _plan(self) -> Engine:
        engine: Engine
        rule = self._weighting, self._backend, self._round, self._extrapolate, self._excluded
        if self._distributed.group is None:
            layout = self._members.layout()
            engine = Engine(layout, *rule)
        else:
            made = []

            def describe() -> dict[str, Any]:
                made.append(self._members.layout())
                self._distributed.device = made[0].device
                return describe_rank(self._distributed.group, made[0], self._settings())

            ranks = self._distributed.all_gather(describe)
            layout = made[0]
            engine = GroupEngine(self._distributed.group, ranks, layout, *rule)
        if engine.state.previous:
            engine.state.previous.restore(self._saved(copy=False))
        self._engine, self._watch = engine, self._members.watch(layout)
        self._round = engine.state.round
        self._writes = Writes(layout.tensors if self._extrapolate else ())
        return engine

    def _previous(self) -> Previous | None:
        if self._engine is None:
            return None
        self._engine.follow_stream()
        return self._engine.state.previous

    def _saved(self, copy: bool = True) -> Saved:
        previous = self._previous()
        saved = previous.saved(copy) if previous else _NOTHING
        # A loaded state may have layers that are not planned yet, such as frozen ones.
        return {key: {**(self._loaded or _NOTHING)[key], **saved[key]} for key in _NOTHING}

    def _restore(self, saved: Saved) -> None:
        self._loaded = saved
        if previous := self._previous():
            previous.restore(saved)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to go on as an unbroken one: the counters and the seed, and to
        extrapolate a copy of the members' common weights after the last exchange."""
        counts = {"steps": self._steps, "exchanges": int(self._round), "seed": self._seed}
        if self._extrapolate:
            return {"format": STATE_FORMAT, **counts, **self._saved()}
        return {"format": 1, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keys = ["format", "steps", "exchanges", "seed"]
        keys += list(_NOTHING) if state.get("format") == STATE_FORMAT else []
        if missing := [key for key in keys if key not in state]:
            raise ValueError(f"this is not a Communicator's state: it lacks {missing}")
        if state["format"] not in (1, STATE_FORMAT):
            raise ValueError(f"this state has format {state['format']}; it needs a newer dcl_fast")
        steps, exchanges = (check_int(key, state[key], 0) for key in ("steps", "exchanges"))
        seed = check_seed(state["seed"])
        saved = _NOTHING
        if self._extrapolate and state["format"] == STATE_FORMAT:
            saved = {key: state[key] for key in _NOTHING}
            for name, ours in self._saved(copy=False)["previous"].items():
                if (theirs := saved["previous"].get(name, ours)).shape != ours.shape:
                    raise ValueError(
                        f"this state is of other members: its layer '{name}' has shape "
                        f"{tuple(theirs.shape)}, and theirs has {tuple(ours.shape)}"
                    )
        self._restore(saved)
        if self._engine:  # the members' own state may be loaded next
            self._writes.mark(None)
        self._round.fill_(exchanges)
        self._steps, self._seed = steps, seed

    def __getstate__(self) -> dict[str, Any]:
        """A copy plans for the copied members when it first exchanges."""
        if self._distributed.group is not None:
            raise TypeError("a Communicator with a group cannot be copied; save its state_dict()")
        plan = {"_engine": None, "_exchanged": None, "_watch": None, "_writes": None}
        plan["_distributed"] = None
        return {**self.__dict__, **plan, "_round": int(self._round), "_loaded": self._saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state["_beta"], float):  # pickled by 0.1.0
            state |= {"_beta": Beta(state["_beta"]), "_extrapolate": False, "_loaded": None}
        with torch.inference_mode(False):
            self.__dict__.update(state, _round=torch.tensor([state["_round"]], device="cpu"))
        self._distributed = DistributedContext()

    def __repr__(self) -> str:
        return (
            f"Communicator(beta={self._beta.describe()}, every={self.every}, "
            f"weighting={self.weighting!r}, extrapolate={self.extrapolate})"
        )
