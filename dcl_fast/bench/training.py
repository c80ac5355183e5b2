"""Times the Trainer beside the loops that people write, in training samples a second."""

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, Dataset

from dcl_fast.bench import peers, small_networks
from dcl_fast.bench.timing import interleave, seconds
from dcl_fast.data.tensor_data import TensorData
from dcl_fast.devices import get_fastest_precision
from dcl_fast.exchange.communicator import Communicator
from dcl_fast.runs.extras import optional
from dcl_fast.training.trainer import Trainer
from dcl_fast.vision import datasets, networks
from dcl_fast.vision.config import Config
from dcl_fast.vision.images import ImageData

Sampler = Callable[[], float]  # samples a second
RATIOS = {
    "over_plain": ("ours", "plain"),
    "over_vmap": ("ours", "vmap"),
    "over_best": ("ours", "best"),
    "compiled_over_best": ("compile", "best"),
    "tight_over_ours": ("tight", "ours"),
    "scratch_over_plain": ("scratch", "plain scratch"),
}
_PEERS = "plain", "tuned", "vmap", "graph of tuned", "graph of vmap"
_CLASSES = 10
_SAMPLES = 1 << 13  # of random data, at most: an epoch goes over them as often as it takes


class _Transformed(Dataset[tuple[Tensor, int]]):
    """As torchvision's own data sets do it: a PIL image through per-sample transforms."""

    def __init__(self, data: ImageData) -> None:
        transforms = optional("torchvision", "the plain loop on images").transforms
        self.images, self.labels = data.tensors[0].numpy(), data.tensors[1].tolist()
        inputs = data.preprocessing
        steps = [
            transforms.ToPILImage(),
            transforms.RandomCrop(inputs.size, data.pad),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(inputs.mean, inputs.std),
        ]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.images[index]), self.labels[index]


class _Repeated(TensorData):
    def __init__(self, tensors: tuple[Tensor, ...], length: int) -> None:
        super().__init__(*tensors)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def get_batch(self, keys: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.index_select(0, keys & _SAMPLES - 1) for tensor in self.tensors)


@dataclass
class Case:
    """Every contender trains the same networks, and exchanges. The data is random if there is a
    `shape` for a sample, and otherwise Fashion-MNIST's images, flipped and cropped."""

    model: str
    members: int
    device: torch.device
    steps: int  # in one timing
    batch_size: int = 128
    shape: tuple[int, ...] | None = None
    optimizer: str = "sgd"

    @property
    def every(self) -> int:
        return min(10, self.steps)

    @property
    def _shape(self) -> tuple[int, ...]:
        side = 28 if self.model == "small-cnn" else 32
        return self.shape or (1, side, side)

    def _network(self) -> nn.Module:
        with self.device:
            if self.model in small_networks.SHAPES:
                return small_networks.build(self.model, self._shape, _CLASSES)
            return networks.build(self.model, self._shape[0], _CLASSES, self._shape[-1])

    def _networks(self) -> list[nn.Module]:
        return [self._network().to(self.device) for _ in range(self.members)]

    @cached_property
    def _samples(self) -> TensorData:
        if not self.shape:
            data = datasets.load(Config(image_size=self._shape[-1], flip=True, pad=4)).train
            assert isinstance(data, ImageData)  # only folders stream
            return data
        model = self._network().eval()
        x = small_networks.random_samples(model, (_SAMPLES, *self.shape))
        try:
            output = model.to(self.device)(x[:2].to(self.device))
        except Exception as error:
            raise ValueError(f"{self.model} cannot take samples of {self.shape}: {error}") from None
        return TensorData(x, torch.randint(output.shape[1], (_SAMPLES, *output.shape[2:])))

    def _data(self, steps: int) -> TensorData:
        data, length = copy.copy(self._samples), steps * self.batch_size
        if self.shape:
            return _Repeated(data.tensors, length)
        data.tensors = tuple(tensor[torch.arange(length) % len(data)] for tensor in data.tensors)
        return data

    def _sampler(self, epoch: Callable[[], object]) -> Sampler:
        samples = self.steps * self.batch_size * self.members
        return lambda: samples / seconds(epoch, self.device)

    def _autocast(self, precision: str) -> torch.autocast:
        enabled = precision == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def _optimizer(self, parameters: Any, fused: bool | None = True) -> torch.optim.Optimizer:
        if self.optimizer == "adamw":
            return torch.optim.AdamW(parameters, fused=fused)
        return torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=1e-4, nesterov=True, fused=fused)

    def _keys(self) -> Tensor:
        """[steps, K, batch]."""
        size = self.steps, self.members, self.batch_size
        noise = torch.randint(1 << 31, size, device=self.device) << 32
        return noise | torch.randint(self.steps * self.batch_size, size, device=self.device)

    def plain(self) -> Sampler:
        """Members in turn, in float32, with the exchange as a loop over tensors. Images come
        through a DataLoader each.

        It is slow, and its speed a sample does not depend on K, so it trains 8 members at most.
        """
        if self.members > 8:
            return replace(self, members=8).plain()
        return self._sampler(self._plain_loop(self._data(self.steps)))

    def _plain_loop(self, data: TensorData) -> Callable[[], None]:
        models = self._networks()
        optimizers = [self._optimizer(model.parameters(), None) for model in models]
        images = _Transformed(data) if isinstance(data, ImageData) else None

        def epoch() -> None:
            steps: Iterable[Any] = (map(data.get_batch, keys) for keys in self._keys().cpu())
            if images:
                loaders = (DataLoader(images, self.batch_size, shuffle=True) for _ in models)
                steps = zip(*loaders, strict=True)
            for step, batches in enumerate(steps, 1):
                for model, optimizer, (x, y) in zip(models, optimizers, batches, strict=True):
                    optimizer.zero_grad()
                    F.cross_entropy(model(x.to(self.device)), y.to(self.device)).backward()
                    optimizer.step()
                if step % self.every == 0:
                    peers.loop_on_modules(models, 0.1, "layer")

        return epoch

    def _loop(
        self,
        step: Callable[[Tensor], None],
        optimizers: list[torch.optim.Optimizer],
        communicator: Communicator,
        graphed: bool,
    ) -> Sampler:
        """`step` trains all members on their keys. It may be replayed from a CUDA graph."""
        keys = self._keys()[0]
        run: peers.Run = partial(step, keys)
        if graphed:
            run()
            for optimizer in optimizers:
                optimizer.param_groups[0]["capturable"] = True
            run = peers.graphed(run)

        def epoch() -> None:
            for each in self._keys():
                keys.copy_(each)
                run()
                communicator.step()

        return self._sampler(epoch)

    def tuned(self, precision: str, graphed: bool = False) -> Sampler:
        """Members in turn, with our resident data, layout, precision and exchange."""
        data = self._data(self.steps).to(self.device)
        models = self._networks()
        if not self.shape:
            models = [model.to(memory_format=torch.channels_last) for model in models]
        optimizers = [self._optimizer(model.parameters()) for model in models]
        communicator = Communicator(models, every=self.every)

        def step(keys: Tensor) -> None:
            for model, optimizer, own in zip(models, optimizers, keys, strict=True):
                x, y = data.get_batch(own)
                with self._autocast(precision):
                    loss = F.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        return self._loop(step, optimizers, communicator, graphed)

    def vmap(self, precision: str, graphed: bool = False) -> Sampler:
        """All members in one pass over stacked parameters, with one fused optimizer."""
        data, models = self._data(self.steps).to(self.device), self._networks()
        weights, buffers = torch.func.stack_module_state(models)
        skeleton, optimizer = copy.deepcopy(models[0]), self._optimizer(weights.values())
        members = [
            {name: w.detach()[i] for name, w in weights.items()} for i in range(self.members)
        ]
        communicator = Communicator(members, every=self.every)
        # vmap's BatchNorm takes no mix of dtypes.
        for module in skeleton.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())

        def loss(own: Any, statistics: Any, x: Tensor, y: Tensor) -> Tensor:
            return F.cross_entropy(
                torch.func.functional_call(skeleton, (own, statistics), x).float(), y
            )

        @sdpa_kernel(SDPBackend.MATH)  # the one that has a batching rule
        def step(keys: Tensor) -> None:
            x, y = (values.unflatten(0, keys.shape) for values in data.get_batch(keys.flatten()))
            with self._autocast(precision):
                losses = torch.vmap(loss, randomness="different")(weights, buffers, x, y)
            losses.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return self._loop(step, [optimizer], communicator, graphed)

    def trainer(self, precision: str, **options: Any) -> Trainer:
        options.setdefault("every", self.every)
        return Trainer(
            self._network,
            self.members,
            optimizer=self._optimizer,
            batch_size=self.batch_size,
            device=self.device,
            precision=precision,
            progress=False,
            **options,
        )

    def ours(self, trainer: Trainer) -> Sampler:
        """A fit does not time its first round, so it gets one more than the others. On a GPU
        it goes on to capture its graphs, so there a second epoch counts."""
        data, epochs = self._data(self.steps + self.every), 1 + (self.device.type == "cuda")
        return lambda: float(trainer.fit(data, epochs=epochs)[-1]["images_per_second"])

    def from_scratch(self, precision: str | None) -> Sampler:
        """The Trainer, or with None the plain loop, from before its networks are made."""
        data = self._data(self.steps)
        if precision is None:
            return self._sampler(lambda: self._plain_loop(data)())
        return self._sampler(lambda: self.trainer(precision).fit(data, epochs=1))


def _fits(make: Callable[[], Sampler]) -> Sampler | None:
    """A contender after its warm-up, or None if it runs out of memory."""
    try:
        (sampler := make())()
    except torch.OutOfMemoryError:
        return None
    return sampler


def measure(
    case: Case, precisions: Iterable[str] = (), skip: Collection[str] = (), rounds: int = 5
) -> list[dict[str, Any]]:
    """A row for each precision: by default the hardware's, and float32 if that is another."""
    precisions = dict.fromkeys(precisions or [get_fastest_precision(case.device), "float32"])
    makers: dict[str, Callable[[], Sampler]] = {"plain": case.plain}
    makers["plain scratch"] = partial(case.from_scratch, None)
    trainers = {precision: case.trainer(precision) for precision in precisions}
    for precision, trainer in trainers.items():
        others: dict[str, Any] = {
            "tight": {"extrapolate": True, "every": 2},
            "compile": {"compile": True},
        }
        makers[f"ours/{precision}"] = partial(case.ours, trainer)
        for name in others.keys() - set(skip):
            makers[f"{name}/{precision}"] = partial(
                case.ours, case.trainer(precision, **others[name])
            )
        for name, loop in {"tuned": case.tuned, "vmap": case.vmap}.items():
            makers[f"{name}/{precision}"] = partial(loop, precision)
            if case.device.type == "cuda":
                makers[f"graph of {name}/{precision}"] = partial(loop, precision, True)
        makers[f"scratch/{precision}"] = partial(case.from_scratch, precision)
    wanted = (name for name in makers if name.partition("/")[0].split()[-1] not in skip)
    samplers = {name: _fits(makers[name]) for name in sorted(wanted)}
    speeds = interleave({name: sampler for name, sampler in samplers.items() if sampler}, rounds)

    rows = []
    for precision, trainer in trainers.items():
        mine = {
            name.partition("/")[0]: speed
            for name, speed in speeds.items()
            if name.partition("/")[2] in ("", precision)
        }
        exchange = interleave({"": partial(seconds, trainer.communicator.exchange, case.device)}, 9)
        medians = {name: speed.median for name, speed in mine.items()}
        medians["best"] = max(medians.get(name, 0) for name in _PEERS)
        samples = case.every * case.batch_size * case.members
        rows.append(
            {
                "model": case.model,
                "members": case.members,
                "batch_size": case.batch_size,
                "precision": precision,
                "schedule": trainer.summary["schedule"],
                **{
                    name: medians[ours] / medians[other]
                    for name, (ours, other) in RATIOS.items()
                    if ours in medians and other in medians
                },
                "exchange_share": exchange[""].median * medians["ours"] / samples,
                "images_per_second": {name: asdict(speed) for name, speed in mine.items()},
            }
        )
    return rows
