"""What a recipe may say. A test holds docs/reference/recipe.md in step with it."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    model_serializer,
)

from trainer.config import secrets
from trainer.config.errors import listing, nearest

RATE_CURVES = ("constant", "linear", "cosine", "warmup_stable_decay", "inverse_sqrt")
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = rf"(\d+(?:\.\d+)?)\s*({'|'.join(sorted(_SECONDS, key=len, reverse=True))})\s*"


def seconds(duration: str) -> float:
    """The length of a duration such as "90s", "10min" or "1h30min"."""
    parts = re.findall(_DURATION_PART, duration)
    total = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", duration) or total <= 0:
        raise ValueError('must be a time such as "90s", "10min" or "1h30min"')
    return total


def whole(value: Any) -> Any:
    """TOML reads 1e4 as a float; where an integer is wanted, it is one."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _duration(text: str) -> str:
    seconds(text)
    return text


def _period(value: Any) -> Any:
    if isinstance(value, str):
        return _duration(value)
    if type(whole(value)) is not int or value < 1:
        raise ValueError('must be a number of steps, at least 1, or a time such as "10min"')
    return whole(value)


def _microbatches(value: Any) -> Any:
    if value != "auto" and (type(whole(value)) is not int or value < 1):
        raise ValueError('must be a whole number, at least 1, or "auto"')
    return whole(value)


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"must be a regular expression ({error})") from None
    return pattern


def _ordered(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise ValueError("must be [low, high] with low below high")
    return bounds


def _range(ends: Any) -> Any:
    is_pair = isinstance(ends, list) and [type(whole(end)) for end in ends] == [int, int]
    if not (is_pair and ends[0] <= ends[1]):
        raise ValueError("must be a first and a last step, such as [1200, 1210]")
    return ends


def _points(points: list[list[float]]) -> list[list[float]]:
    are_pairs = points and all(len(p) == 2 and all(map(math.isfinite, p)) for p in points)
    if not are_pairs or any(a[0] > b[0] for a, b in itertools.pairwise([[0.0], *points])):
        raise ValueError(
            "must be pairs of a step and a value, in order, as in [[0, 0.1], [500, 0]]"
        )
    return points


def _built_in_or_import(kinds: Sequence[str]) -> AfterValidator:
    def check(kind: str) -> str:
        if kind not in kinds and ":" not in kind:
            close = nearest(kind, kinds)
            choices = f"{close!r}, perhaps," if close else listing(map(repr, kinds))
            raise ValueError(f'must be {choices} or a function such as "file.py:name"')
        return kind

    return AfterValidator(check)


def _word(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("may hold only letters, digits, '_' and '-'")
    return name


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _named(value: Any) -> Any:
    return {"kind": value} if isinstance(value, str) else value


def _switch_or_table(value: Any) -> Any:
    if not isinstance(value, bool | dict):
        raise ValueError("must be true, false or a table of the client's settings")
    return value


WIDEST = 0.2887  # The width of a power average that is the plain mean.
# Steps are counted in 32 bits on the device.
Count = Annotated[int, BeforeValidator(whole), Field(ge=1, lt=2**31)]
Natural = Annotated[int, BeforeValidator(whole), Field(ge=0, lt=2**31)]
Seed = Annotated[int, BeforeValidator(whole), Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Regex = Annotated[str, AfterValidator(_regex)]
Width = Annotated[float, Field(ge=0.001, le=WIDEST)]
Duration = Annotated[str, AfterValidator(_duration)]
Bounds = Annotated[list[float], AfterValidator(_ordered)]
Tracker = Annotated[bool | dict[str, Any], BeforeValidator(_switch_or_table)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Component(Table):
    """A table whose `kind` picks a component; keys that are not fields are its arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def arguments(self) -> Mapping[str, Any]:
        return MappingProxyType(self.model_extra or {})


class Run(Table):
    steps: Count | None = None
    epochs: Positive | None = None
    tokens: Annotated[int, BeforeValidator(whole), Field(ge=1)] | None = None
    batch_size: Count = 64
    microbatches: Annotated[int | Literal["auto"], BeforeValidator(_microbatches)] = 1
    per_microbatch: bool | None = None
    seed: Seed = 0
    precision: Literal["float32", "bfloat16"] = "float32"
    on_nonfinite: Literal["stop", "skip"] = "stop"
    on_spike: Literal["warn", "skip", "rewind", "stop"] = "warn"
    skip_steps: list[Annotated[list[Count], BeforeValidator(_range)]] | None = None
    max_time: Duration | None = None

    @property
    def microbatch_count(self) -> int:
        """It is 1 until "auto" has been replaced by a number."""
        return 1 if self.microbatches == "auto" else self.microbatches


class Data(Component):
    kind: str | None = None
    holdout: BelowOne | None = None
    eval_path: str | None = None
    split: Literal["random", "order", "reverse", "group"] | None = None
    split_seed: Seed = 0
    shuffle: bool = True
    assume_unseen: bool | None = None


class Model(Component):
    kind: str


class Task(Component):
    kind: str | None = None


class Loss(Component):
    name: Annotated[str, AfterValidator(_word)]
    kind: str
    train: Annotated[list[Regex], BeforeValidator(_listed), Field(min_length=1)]
    every: Count = 1


class Hook(Component):
    kind: str


class Augment(Component):
    kind: str


class Logger(Component):
    kind: str

    @model_serializer(mode="wrap")
    def _briefly(self, whole: Callable[[Any], Any]) -> Any:
        return whole(self) if self.arguments else self.kind


class Schedule(Component):
    """A factor on the learning rate. Only a function of the user's own takes arguments."""

    kind: Annotated[str, _built_in_or_import(RATE_CURVES)] = "constant"
    warmup_steps: Natural = 0
    final_fraction: Fraction = 0.0
    steps: Count | None = None
    decay_steps: Count | None = None
    cooldown: Annotated[list[Natural], BeforeValidator(_range)] | None = None


class Curve(Component):
    """One of [[schedules]]."""

    key: str
    kind: Annotated[str, _built_in_or_import(("linear", "cosine", "step"))] = "linear"
    points: Annotated[list[list[int | float]], AfterValidator(_points)] | None = None


class Rule(Component):
    """The keys that [optimizer] and its groups have in common."""

    learning_rate: NonNegative | None = None
    schedule: Annotated[Schedule, BeforeValidator(_named)] | None = None
    clip_value: Positive | None = None
    bounds: Bounds | None = None


class Group(Rule):
    match: Regex
    kind: str | None = None


class Optimizer(Rule):
    kind: str = "adamw"
    clip_norm: Positive | None = None
    groups: list[Group] = []


# The keys that only some kinds take, with their defaults. A default of ... must be given.
SCHEDULE_KEYS: dict[str, dict[str, Any]] = {"warmup_stable_decay": {"decay_steps": None}}
TARGET_KEYS: dict[str, dict[str, Any]] = {
    "ema": {"decay": 0.999, "every": 1, "warmup": False, "final_decay": None},
    "periodic": {"every": ...},
    "power": {"width": 0.05, "snapshot_every": None},
    "frozen": dict.fromkeys(("path", "weights", "model", "outputs")),
}


class Target(Table):
    kind: Literal["ema", "periodic", "power", "frozen"]
    decay: Fraction | None = None
    every: Count | None = None
    warmup: bool | None = None
    final_decay: Fraction | None = None
    width: Width | None = None
    snapshot_every: Count | None = None
    path: str | None = None
    weights: str | None = None
    model: Model | None = None
    outputs: Count | None = None
    include: list[Regex] | None = None
    exclude: list[Regex] = []


class LayerDecay(Table):
    rate: Annotated[float, Field(gt=0, le=1)]
    layers: Regex


class Params(Table):
    freeze: list[Regex] = []
    exclude: list[Regex] = []
    layer_decay: LayerDecay | None = None


class Lora(Table):
    match: Annotated[list[Regex], BeforeValidator(_listed), Field(min_length=1)]
    rank: Count = 8
    alpha: Positive | None = None
    train: Annotated[list[Regex], BeforeValidator(_listed)] = []


class WarmStart(Table):
    path: str
    include: list[Regex] = []
    exclude: list[Regex] = []
    weights: str | None = None
    encoder: bool | None = None
    rename: dict[Regex, str] | None = None


class EvalSet(Component):
    name: Annotated[str, AfterValidator(_word)]
    path: str
    kind: str | None = None
    score: Literal["loss", "choices", "answers"] = "loss"


class Eval(Table):
    every: Count | None = None
    at_start: bool | None = None
    weights: str = "model"
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    batch_size: Count | None = None
    hooks: list[Hook] | None = None
    sets: list[EvalSet] | None = None
    also: Annotated[list[str], BeforeValidator(_listed)] | None = None


class Checkpoint(Table):
    every: Annotated[int | str, BeforeValidator(_period)] = "10min"
    keep: Count = 3
    keep_every: Count | None = None


class Log(Table):
    every: Count = 50
    layers: Count | None = None
    tensorboard: bool = False
    wandb: Tracker | None = None
    mlflow: Tracker | None = None
    logger: Annotated[Logger, BeforeValidator(_named)] | None = None

    @property
    def trackers(self) -> dict[str, dict[str, Any]]:
        """The settings of each one that is on."""
        given = {"wandb": self.wandb, "mlflow": self.mlflow}
        tables = {name: {} if value is True else value for name, value in given.items()}
        return {name: table for name, table in tables.items() if isinstance(table, dict)}


class ShardingRule(Table):
    match: Regex
    axes: list[str]


class Devices(Table):
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    count: Count | None = None
    threads: Annotated[Count, Field(le=4096)] | None = None
    kernels: Literal["native", "jax"] | None = None
    sharding: Literal["data", "fsdp"] = "data"
    mesh: dict[Annotated[str, AfterValidator(_word)], Count] | None = None
    rules: list[ShardingRule] | None = None
    deterministic: bool = False
    timeout: Duration = "2min"


class Recipe(Table):
    """A checked recipe. It never changes; `with_defaults` and `with_values` make another."""

    run: Run = Field(default_factory=Run)
    data: Data | None = None
    augment: list[Augment] | None = None
    model: Model
    lora: Lora | None = None
    task: Task = Field(default_factory=Task)
    losses: list[Loss] | None = None
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedules: list[Curve] | None = None
    targets: dict[str, Target] = {}
    params: Params = Field(default_factory=Params)
    warm_start: WarmStart | None = None
    eval: Eval = Field(default_factory=Eval)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    log: Log = Field(default_factory=Log)
    devices: Devices = Field(default_factory=Devices)
    # For each string that came from the environment, by its place and value, how it was written.
    _written: dict[tuple[secrets.Location, str], str] = PrivateAttr(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """The recipe as TOML values, each table's `kind` first."""
        return _kind_first(self.model_dump(exclude_none=True))

    def as_stored(self) -> dict[str, Any]:
        """The same with no secret, and with each `${env:NAME}` as it was written."""

        def stored(at: secrets.Location, text: str) -> str:
            return secrets.conceal(at, self._written.get((at, text), text))

        return secrets.map_strings(self.as_dict(), stored)

    def without_secrets(self, text: str) -> str:
        """A command or a message, without what `as_stored` leaves out of the recipe."""
        for (_, value), written in self._written.items():
            text = text.replace(value, written) if value else text
        for at, value in secrets.strings_in(self.as_dict()).items():
            for secret in secrets.secrets_in(at, value):
                text = text.replace(secret, secrets.WITHHELD)
        return secrets.conceal((), text)

    def hashes_of_environment(self) -> dict[str, str]:
        """By dotted key, but for secrets, the log, and data files, which go by their content."""
        return {
            ".".join(at): hashlib.sha256(ascii(value).encode()).hexdigest()
            for at, value in self._written
            if at[0] != "log" and not (at[0] == "data" and at[-1] in ("path", "eval_path"))
            if not secrets.secrets_in(at, value)
        }

    def written_as(self, *others: "Recipe") -> "Recipe":
        """The recipe, knowing which of the `others`' strings came from the environment."""
        for other in others:
            self._written.update(other._written)
        return self

    @property
    def is_pretrained(self) -> bool:
        return bool(self.model.arguments.get("pretrained"))

    @property
    def also_scored(self) -> list[str]:
        """Beside `eval.weights`: by default, the model and each target that follows it."""
        if self.eval.also is not None:
            return self.eval.also
        targets = self.targets.items()
        following = [name for name, target in targets if "path" not in TARGET_KEYS[target.kind]]
        taken = [self.eval.weights, *(each.name for each in self.eval.sets or ())]
        sources = self.data.arguments.get("sources") if self.data else None
        for source in sources if isinstance(sources, list) else ():
            taken += [source.get("name", "")] if isinstance(source, dict) else []
        return [name for name in ("model", *following) if name not in taken]

    @property
    def rate_schedules(self) -> dict[str, Schedule]:
        """The schedules of rates that the recipe writes out, by their dotted keys."""
        rules: dict[str, Rule] = {"optimizer": self.optimizer}
        rules |= {f"optimizer.groups.{i}": group for i, group in enumerate(self.optimizer.groups)}
        return {f"{key}.schedule": rule.schedule for key, rule in rules.items() if rule.schedule}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Recipe":
        """The recipe with these values under those of the dotted keys that it leaves unset."""
        return self._with(defaults, dict.setdefault)

    def with_values(self, values: Mapping[str, Any]) -> "Recipe":
        """The recipe with these values under the dotted keys. None unsets a key."""
        return self._with(values, dict.__setitem__)

    def without(self, keys: Sequence[str]) -> "Recipe":
        return self._with(dict.fromkeys(keys), dict.pop)

    def _with(self, values: Mapping[str, Any], assign: Any) -> "Recipe":
        raw = self.as_dict()
        for key, value in values.items():
            table = raw
            *parents, name = key.split(".")
            for part in parents:
                table = table[int(part)] if isinstance(table, list) else table[part]
            if isinstance(table, list):
                table[int(name)] = value
            else:
                assign(table, name, value)
        return Recipe.model_validate(raw).written_as(self)


def _kind_first(value: Any) -> Any:
    if isinstance(value, list):
        return [_kind_first(item) for item in value]
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key not in ("name", "match", "kind"))
        return {key: _kind_first(value[key]) for key in keys}
    return value
