"""What run.json and checkpoint.json hold, and how the files of earlier releases are read.

docs/runs.md explains each key. A release that adds one gives older files their value for it in `upgrade`.
"""

import contextlib
import hashlib
import itertools
import json
from typing import Any, Literal, Self

import pydantic

from ppo_jax import spaces
from ppo_jax.config.arguments import map_arguments
from ppo_jax.config.schema import Config, EvalConfig, NetworkConfig
from ppo_jax.config.values import merged
from ppo_jax.envs import simulators
from ppo_jax.envs.identity.task import Task
from ppo_jax.errors import UsageError
from ppo_jax.run import changes
from ppo_jax.run.callbacks import Status
from ppo_jax.run.scoring import EarlyStopping, Objective, Score
from ppo_jax.utils import variables
from ppo_jax.utils.json import read_record, record_text
from ppo_jax.version import __version__

FORMAT = 2  # of a run directory, its checkpoints and its mirror

JsonObject = dict[str, Any]


def upgrade(record: JsonObject) -> JsonObject:
    """Returns a stored record with the keys that its release did not write yet. It may be a damaged one."""
    behaviors = record["behaviors"] if isinstance(record.get("behaviors"), dict) else {}
    kernels = str(record.get("kernels"))
    added: JsonObject = {
        "process_count": 1,
        "agents": dict.fromkeys(behaviors, 1),
        "group_room": {},
        "demos": None,
        "teachers": {},
        "backends": {} if "+" in kernels else dict.fromkeys(behaviors, kernels),
        "kernel_build": None,
        "task_id": "",
    }
    if "run_id" in record:
        added |= {"start_id": None, "mirror_complete": False}
    if isinstance(settings := record.get("settings"), dict):
        as_it_trained: JsonObject = {
            "env": {"randomize": False},
            "network": {"keep_symmetry": False, "critic_head_gain": 1.0, "entities": [], "goal": []},
            "ppo": {"stagger": False, "center_critic": False, "std_half_life": None, "critic": "own"},
            "imitation": {"clip_actions": True, "gail_baseline": False},
            "eval": {"metric": "episode_return", "minimize": False, "confirm_episodes": 0},
            "fair_lessons": not settings.get("curriculum"),
        }
        if settings.get("self_play"):
            as_it_trained["self_play"] = {"priority": 0, "best_by_pool": False}
        if _has_raw_images(record.get("env"), behaviors):
            as_it_trained["env"] |= {"kwargs": {"raw_images": True}}
        if record.get("format") == 1:  # which had no variables
            settings = map_arguments(lambda argument, _: variables.escaped(argument), settings)
            settings = _with_optax_muon(settings)
            record = record | {"format": FORMAT}
        record = record | {"settings": merged(as_it_trained, settings)}
        task = [changes.task_settings(record["settings"]), record.get("env_code")]
        added["task_id"] = hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()[:12]
    if "task" not in record:
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            added["task"] = _older_task(record)
    return added | {key: value for key, value in record.items() if key != "env_identity"}


def _with_optax_muon(settings: JsonObject) -> JsonObject:
    """Format 1 holds Muon's state as optax does. Naming one of its arguments, at its default, keeps that."""

    def arguments(ppo: JsonObject) -> JsonObject:
        given = ppo.get("optimizer_kwargs") or {}
        return given or ({"consistent_rms": 0.2} if ppo.get("optimizer") == "muon" else {})

    with contextlib.suppress(AttributeError, LookupError, TypeError):  # damage, which validation names
        shared, behaviors = settings["ppo"], {}
        for name, behavior in settings["behaviors"].items():
            if (own := arguments(shared | behavior["ppo"])) != arguments(shared):
                behaviors[name] = {"ppo": {"optimizer_kwargs": own}}
        return merged(settings, {"ppo": {"optimizer_kwargs": arguments(shared)}, "behaviors": behaviors})
    return settings


def _older_task(record: JsonObject) -> JsonObject:
    """Returns what 0.1.0 knew of a task by its content."""
    encoders = {f"encoder of {name}": x for name, x in (record.get("encoder_code") or {}).items()}
    digests = {key: x for key, x in {"env": record.get("env_code"), **encoders}.items() if x}
    if not (identity := record.get("env_identity")):
        return {"older_digests": digests}
    versions, rows, program, steps = identity["versions"], identity["steps"], identity["program"], None
    if rows and record.get("agents") == {"agent": 1}:  # it saw several agents as one
        # It had 13 rows for each seed, and other seeds than today after an ending.
        episodes = (rows[first : first + 13] for first in range(0, len(rows), 13))
        cut = [list(itertools.takewhile(lambda row: not row[1], episode)) for episode in episodes]
        steps = {"libraries": versions["steps"], "episodes": cut}
    values = identity["values"]
    return {
        "older_digests": digests,
        "facts": {"the time limit": values["the time limit"]} if steps and "the time limit" in values else {},
        "can_be_tried": True,
        "program": program and program | {"traced_by": versions["program"], "exact": None},
        "steps": steps,
    }


def _has_raw_images(env: object, behaviors: JsonObject) -> bool:
    """Returns whether a run is of a game with images, from before their layouts were told apart."""
    if not isinstance(env, dict) or "raw_images" in env or not simulators.is_game(env.get("env_id")):
        return False
    try:
        observed = [spaces.from_json(x["observation_space"]) for x in behaviors.values()]
    except (LookupError, TypeError, ValueError):  # damage, which is named where the spaces are needed
        return False
    return any(map(simulators.has_images, observed))


class Unreadable(UsageError):
    """A file that is not JSON, lacks a key, or has a value of the wrong kind."""


class Stored(pydantic.BaseModel, frozen=True, extra="allow"):
    """A JSON file of a run, or an object in one. Keys that a later release has added are kept."""

    @classmethod
    def read(cls, text: bytes, file: object) -> Self:
        """Parses the contents of `file`. Raises `Unreadable`, or UsageError for a newer format."""
        damaged = f"{file} is damaged, or is another program's"
        try:
            data = read_record(text)
        except (ValueError, TypeError, LookupError) as error:
            raise Unreadable(f"{damaged}: {error}.") from None
        if isinstance(found := data.get("format"), int) and found > FORMAT:
            raise UsageError(
                f"{file} has format {found}, and ppo_jax {__version__} reads up to format {FORMAT}. "
                "Nothing was changed. Upgrade ppo-jax to open it."
            )
        try:
            return cls.model_validate(data, context="stored")
        except pydantic.ValidationError as invalid:
            raise Unreadable(f"{damaged}: {_first_problem(invalid)}.") from None

    def to_json(self) -> JsonObject:
        """Returns its keys, without the optional ones that were never set."""
        return self.model_dump(exclude_unset=True)

    def text(self) -> str:
        return record_text(self.to_json())


def _first_problem(invalid: pydantic.ValidationError) -> str:
    problem = invalid.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"the key {key} is missing"
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"]).rstrip(".")
        return f"in {key}, {cause}" if key else cause
    return f"{key} is {problem['input']!r:.60}. {problem['msg']}"


class StoredPolicy(Stored, frozen=True):
    """All that makes a policy, but its weights."""

    spec: JsonObject
    network: NetworkConfig
    normalize_obs: bool
    frame_stack: int


class Record(Stored, frozen=True):
    """How a run is made: the keys that run.json and every checkpoint.json share."""

    format: int
    versions: dict[str, str]
    device: str
    device_count: int
    process_count: int
    platform: str
    kernels: str
    backends: dict[str, str]  # by behavior, as far as it is known
    kernel_build: str | None
    precision: str
    unroll: int
    env: JsonObject  # `env_id` and the env's metadata, which models carry too
    task: Task
    demos: str | None
    teachers: dict[str, StoredPolicy]  # by the behavior that each teaches
    task_id: str  # replaced when the task changes; a checkpoint's score counts only under its run's
    agents: dict[str, int]
    group_room: dict[str, int]  # for each of a game's behaviors that has had groups; see `Roster`
    behaviors: dict[str, JsonObject]  # the spaces of each behavior that the env has shown
    preset: str | None
    given: list[str]
    settings: JsonObject

    @pydantic.model_validator(mode="before")
    @classmethod
    def _upgraded(cls, data: object, info: pydantic.ValidationInfo) -> object:
        return upgrade(data) if info.context == "stored" and isinstance(data, dict) else data

    @pydantic.field_validator("env")
    @classmethod
    def _has_id(cls, env: JsonObject) -> JsonObject:
        if "env_id" not in env:
            raise ValueError("the key env_id is missing")
        return env

    @pydantic.field_validator("settings")
    @classmethod
    def _are_valid(cls, settings: JsonObject, info: pydantic.ValidationInfo) -> JsonObject:
        if info.context == "stored":
            Config(**settings)
        return settings

    def config(self) -> Config:
        """Returns the resolved settings."""
        return Config(**self.settings)

    def shared(self) -> JsonObject:
        """Returns the keys that both files have, to make a record of either kind from."""
        return {key: getattr(self, key) for key in Record.model_fields}

    @property
    def objective(self) -> Objective:
        return Objective(self.settings["eval"]["metric"], self.settings["eval"]["minimize"])

    @property
    def was_scored_unfairly(self) -> bool:
        """Whether 0.1.0 scored it by those episodes of a vector env or a game that ended first."""
        is_batch = bool(self.env.get("env_batched")) and not self.settings["env"].get("exclusive")
        return is_batch and self.versions.get("ppo_jax") == "0.1.0"


class CheckpointRecord(Record, frozen=True):
    """The contents of checkpoint.json."""

    step: int
    iteration: int
    elapsed_seconds: float
    score: float | None  # what ranks it
    standing: EarlyStopping
    evaluation_due: bool = False  # training stopped before the evaluation of this step was over
    env_faults: int = 0  # episodes of training so far that ended in a fault of the env
    undone_updates: int = 0  # updates so far that went non-finite
    sample: dict[str, bool] = {}  # by behavior, whether its models sample by default, if that is known
    is_provisional: bool = False  # `score` rests on too few episodes of training to tell it from luck
    test: Score | None = None  # what is reported
    behavior_tests: dict[str, Score] = {}

    def owes_evaluation(self, settings: EvalConfig) -> bool:
        """Returns whether a run that continues with these settings first makes up this step's evaluation."""
        return self.evaluation_due and settings.enabled

    def standing_under(self, settings: EvalConfig) -> EarlyStopping:
        """Returns the state of the stopping rules, which starts anew if the objective has changed."""
        return self.standing if self.objective == Objective.of(settings) else EarlyStopping()


class Restart(Stored, frozen=True):
    """A point from which the run was resumed."""

    step: int
    elapsed_seconds: float


class SettingChange(Stored, frozen=True):
    """A setting, or a part of the env, that changed when the run was resumed at `step`."""

    step: int
    key: str
    old: object
    new: object


class Timings(Stored, frozen=True):
    """How one start of the trainer spent its time."""

    prepare_seconds: float
    steps: int
    train_seconds: float
    longest_gap_seconds: float
    checkpoints_put_off: int


class RunRecord(Record, frozen=True):
    """The contents of run.json."""

    run_id: str
    start_id: str | None
    mirror_complete: bool
    status: Literal["running", Status]
    error: str | None
    step: int
    origin: dict[str, str]
    restarts: list[Restart]
    changes: list[SettingChange]
    last_start: Timings | None = None
    device_gap: float | None = None
