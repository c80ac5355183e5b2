"""Chooses one network from a run, and scores runs and exported networks."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from dcl_fast.checkpoint.files import CHECKPOINT_FILE, SUMMARY_FILE, load_checkpoint
from dcl_fast.checkpoint.schema import Checkpoint
from dcl_fast.data.factory import LoaderConfig
from dcl_fast.runs.records import Record, format_score
from dcl_fast.seeding import fork_generators, seed_generators
from dcl_fast.training import inference
from dcl_fast.training.averaged_model import are_far_apart
from dcl_fast.training.averaging import average
from dcl_fast.vision import datasets, networks
from dcl_fast.vision.config import Config
from dcl_fast.vision.datasets import Data
from dcl_fast.vision.exported import Card
from dcl_fast.vision.files import Images, labels_of, workers_for

State = dict[str, Any]
_BATCH = 128
# By how much the average may trail the members' mean: in accuracy, or as a share of the loss.
_TOLERATED = {"accuracy": 0.005, "loss": 0.02}
_LUCK = 10  # times that for the best member, which has been picked on the same samples


def probabilities(model: nn.Module, card: Card, data: Images, device: torch.device) -> Tensor:
    # Our own networks are faster channels-last. A user's may need its input contiguous.
    order = torch.contiguous_format if networks.is_users(card.model) else torch.channels_last
    model.to(device).eval()

    def forward(model: nn.Module, batch: Any) -> Any:
        return model(batch[0].contiguous(memory_format=order)).softmax(1)

    batches = inference.create_ordered_batches(
        data, LoaderConfig(_BATCH, device, workers_for(data))
    )
    votes: Tensor = inference.compute_outputs([model], batches(), forward)
    return votes


def accuracy(votes: Tensor, data: Images) -> float:
    return int((votes.argmax(1) == labels_of(data)).sum()) / len(data)


def _better_member(scores: Record, finite: list[int]) -> tuple[int | None, str]:
    """The best member, if the average is clearly behind; and the scores that show it."""
    name = "accuracy" if "average_accuracy" in scores else "loss"
    own, members = scores[f"average_{name}"], scores[f"val_{name}"]
    sign, unit = (1, 1) if name == "accuracy" else (-1, abs(fmean(members[i] for i in finite)))
    leads, margin = {i: sign * (members[i] - own) for i in finite}, _TOLERATED[name] * unit
    best = max(leads, key=leads.__getitem__)
    holds = fmean(leads.values()) <= margin and leads[best] <= _LUCK * margin
    average_score, best_score = format_score(name, own), format_score(name, members[best])
    evidence = f"validation {name} {average_score} against the member's {best_score}"
    return None if holds else best, evidence


@dataclass
class Run:
    """A run's checkpoint, mapped from its file. Only the command line's runs have a card."""

    card: Card | None
    content: Checkpoint
    unfinished: str | None  # how far it has come, if it has not finished

    @classmethod
    def open(cls, folder: Path) -> "Run":
        content = load_checkpoint(folder / CHECKPOINT_FILE)
        place = f"{content['epoch']} epochs, {content['communicator']['steps']} steps"
        is_ours = {"model", "classes", "size", "recipe"} <= content["metadata"].keys()
        card = Card.from_dict(content["metadata"]) if is_ours else None
        return cls(card, content, None if (folder / SUMMARY_FILE).exists() else place)

    @property
    def known(self) -> Card:
        if self.card is None:
            raise ValueError(
                "the run was not made by `dcl-fast train`, so its network is not known"
            )
        return self.card

    @property
    def finite(self) -> list[int]:
        return [i for i in range(len(self.content["members"])) if i not in self.content["diverged"]]

    def own_data(self, config: Config) -> Data:
        data, card = datasets.load(config, self.known), self.known
        if data.identity != card.dataset or card.training_images not in (None, data.fingerprints):
            raise ValueError(
                f"averaging needs the run's training images ({card.dataset}), but {config.dataset} "
                "holds others; name their folder with --dataset, or choose a --member"
            )
        return data

    def member(self, index: int) -> State:
        if not 0 <= index < (count := len(self.content["members"])):
            raise ValueError(f"there is no member {index}: they are numbered 0 to {count - 1}")
        if index not in self.finite:
            raise ValueError(f"member {index} diverged; choose from {self.finite}")
        state: State = self.content["members"][index]["model"]
        if self.card or not any("_orig_mod." in name for name in state):
            return state
        return {name.replace("_orig_mod.", ""): value for name, value in state.items()}

    @property
    def stored_average(self) -> State | None:
        stored = self.content["average"]
        return stored["model"] if stored and stored["members"] == self.finite else None

    def average(self, data: Callable[[], Data], device: torch.device) -> State:
        """The Trainer's own, if the checkpoint has it. `data` is called only where it has not."""
        states = [self.member(index) for index in self.finite]
        if len(states) == 1 or self.stored_average:
            return self.stored_average or states[0]
        if self.card is None:
            try:
                return average(states)
            except ValueError:
                raise ValueError(
                    "this checkpoint has no averaged network, and its buffers cannot be refitted "
                    "here; resume the fit and call trainer.average(), or choose a --member"
                ) from None
        models = []
        for state in states:  # they stay in the file
            models.append(self.card.build())
            models[-1].load_state_dict(state, assign=True)
        models[0].to(device)
        train = data().train
        with fork_generators(device):
            seed_generators(0, device)
            batches = inference.create_shuffled_batches(
                train, LoaderConfig(_BATCH, device, workers_for(train))
            )
            return average(models, (x.contiguous() for x, _ in batches())).state_dict()

    def _validation(
        self, data: Callable[[], Data], mean: Callable[[], State], device: torch.device
    ) -> Record:
        """Its networks' scores on data that is neither trained on nor the test set."""
        record = self.content["record"] or {}
        if self.card and not self.content["metadata"]["val_fraction"]:
            return {}
        if (
            record.get("steps") == self.content["communicator"]["steps"]
            and "average_loss" in record
        ):
            return record
        if self.card is None or (held := data().validation) is None:
            return {}
        scores = self.score(held, device, mean=mean())
        return scores | {"val_accuracy": scores["member_accuracy"]}

    def single(self, data: Callable[[], Data], device: torch.device) -> tuple[State, str]:
        """The network to ship, and which it is. Training scores never decide, as they favour a
        member that has memorised its samples."""
        first, record = self.finite[0], self.content["record"]
        if (best := self.content["best"]) and self.content["keeps_best"]:
            place = f"epoch {best['record']['epoch']}, step {best['record']['steps']}"
            return best["model"], f"the best averaged network, of {place}"
        if len(self.content["members"]) == 1 and self.stored_average:
            return self.stored_average, "the moving average"
        if len(self.finite) == 1:
            return self.member(first), f"member {first}"
        distance = record["distance"] if record else 0
        apart, data = are_far_apart(distance, self.content["started_apart"]), cache(data)
        mean = cache(lambda: self.average(data, device))
        if scores := self._validation(data, mean, device):
            member, evidence = _better_member(scores, self.finite)
        else:
            member, evidence = first if apart else None, f"distance {distance:.2f}"
        if member is None:
            return mean(), f"the average of {len(self.finite)} members"
        cause = "the members are too far apart to average" if apart else "the average is worse"
        return self.member(member), f"member {member}, because {cause} ({evidence})"

    def score(
        self,
        test: Images,
        device: torch.device,
        sizes: Container[int] = (),
        mean: State | None = None,
    ) -> dict[str, Any]:
        """The accuracy of the `mean`, each member, the ensemble, and the first `size` members."""

        def votes(state: State) -> Tensor:
            return probabilities(self.known.build(state), self.known, test, device)

        scores: dict[str, Any] = {"average_accuracy": accuracy(votes(mean), test)} if mean else {}
        total, members, ensembles = torch.zeros(len(test), len(self.known.classes)), [], {}
        for index in range(len(self.content["members"])):
            members.append(float("nan"))
            if index in self.finite:
                total += (own := votes(self.member(index)))
                members[-1] = accuracy(own, test)
            if index + 1 in sizes:
                ensembles[index + 1] = accuracy(total, test)
        scores |= {"member_accuracy": members, "ensemble_accuracy": accuracy(total, test)}
        return scores | ({"ensembles": ensembles} if ensembles else {})
