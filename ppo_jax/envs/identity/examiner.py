"""Finds out what a config's task is today."""

import contextlib
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gymnasium.envs.registration import load_env_creator

from ppo_jax.config.load import CODE_SETTINGS, GAME_PATH
from ppo_jax.config.schema import Config
from ppo_jax.config.values import dotted
from ppo_jax.envs import registered
from ppo_jax.envs.identity import compare, contents, paths
from ppo_jax.envs.identity.code import Code, module_digest
from ppo_jax.envs.identity.compare import Found
from ppo_jax.envs.identity.task import Task, short_hash
from ppo_jax.envs.identity.trial import Sighting, try_out
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.registered import Registered
from ppo_jax.envs.simulators import Instance, SimulatorId
from ppo_jax.utils import devices, imports, opened
from ppo_jax.utils.variables import names_in

if TYPE_CHECKING:
    from ppo_jax.envs.source import EnvSource

_MORE_TRIALS = 3  # that must agree with the first, before a difference counts


def examiner_of(source: "EnvSource", config: Config) -> "Examiner":
    """Returns the one examiner for these settings. A JAX env's `env.params` do not alter its program."""
    env = config.env.model_dump(include={"id", "kwargs", "wrappers", "max_episode_steps", "exclusive"})
    settings = json.dumps([env, _other_code(config)])
    for (other_settings, _), examiner in source.examiners.items():
        if other_settings == settings and examiner.trial and examiner.trial.program:
            return examiner
    return source.examiners.setdefault((settings, json.dumps(config.env.params)), Examiner(source, config))


class Examiner:
    """Gathers a task from its files, from a copy of its env, and from the env that is opened for training.

    Attributes:
        trial: What `try_out` has shown, unless it was not called or failed.
        opening: What opening the env for training has shown.
    """

    def __init__(self, source: "EnvSource", config: Config) -> None:
        self._source, self._config = source, config
        self.trial: Sighting | None = None
        self.opening = Sighting()
        self._other_files = opened.OpenedFiles()  # those of networks, losses and rewards
        self._was_tried = self._was_confirmed = self._reads_at_random = self._lacks_code = False
        self._found: dict[frozenset[str], Found] = {}  # until more is seen
        self._digest = functools.cache(module_digest)

    @functools.cached_property
    def is_stock(self) -> bool:
        return self._source.is_stock(self._config) and not names_in(self._config.env.model_dump())

    @property
    def info(self) -> EnvInfo | None:
        return self.opening.info or (self.trial.info if self.trial else None)

    @property
    def keeps_state(self) -> bool:
        return bool(self.trial and self.trial.keeps_state)

    def watching_env(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to open the env for training. Only the first time counts."""
        return contextlib.nullcontext() if self.is_stock or self.opening.info else self.opening.watching()

    @contextlib.contextmanager
    def watching_other_code(self) -> Iterator[None]:
        """Is the context in which to build networks, losses and rewards."""
        with opened.watching(self._other_files) if _other_code(self._config) else contextlib.nullcontext():
            yield
        self._found.clear()

    def note_opened(self, info: EnvInfo) -> None:
        if not (self.is_stock or self.opening.info):
            self.opening.note_info(info)
            self._found.clear()
            if info.can_copy:
                self.try_out()

    def try_out(self) -> None:
        if not (self._was_tried or self.is_stock):
            self._was_tried = True
            self.trial = self._another_trial()
            if self.trial and self.trial.keeps_state:
                self._keep_what_repeats(1)

    def confirm(self) -> None:
        """Drops from the trial whatever differs between copies, since that says nothing of the task."""
        if not self._was_confirmed:
            self._was_confirmed = True
            self._keep_what_repeats(_MORE_TRIALS)

    def _another_trial(self) -> Sighting | None:
        self._found.clear()
        devices.prepare()
        with contextlib.suppress(Exception):  # opening the env for training says what is wrong with it
            return try_out(self._source.factory(self._config), self._config.env, self.opening.envs)
        return None

    def _keep_what_repeats(self, count: int) -> None:
        for _ in range(count):
            if not ((trial := self.trial) and (other := self._another_trial())):
                return
            trial.files.written |= other.files.written
            self._reads_at_random |= any(
                map(paths.is_data, other.files.read - trial.files.read - trial.files.written)
            )
            if trial.steps and other.steps and compare.in_steps(trial.steps, other.steps):
                trial.steps, trial.keeps_state = None, False
            if trial.program != other.program:
                trial.program = None
            if not (trial.steps or trial.program) and (self._reads_at_random or not trial.files.read):
                return

    def found(self, written: Iterable[str] = ()) -> Found:
        """Returns the task, as far as it has been seen. `written` are the marks that a run has so far."""
        if (known := frozenset(written)) not in self._found:
            self._found[known] = self._gather(known)
        return self._found[known]

    def _gather(self, written: Iterable[str]) -> Found:
        sighting = self.trial or self.opening
        roots, other_code = self._env_roots, self._other_code
        env_code = Code([*roots, *sighting.code])
        imported = [imports.files_opened_by(address) for address in self._addresses()]
        everything = [sighting.files, self.opening.files, self._other_files, *imported]
        own = {path for files in everything for path in files.written if paths.is_data(path)}
        marks = {*written, *(mark for path in own for mark in paths.marks(path))}

        def data(files: Iterable[Path]) -> set[Path]:
            return {path for path in files if paths.is_data(path) and marks.isdisjoint(paths.marks(path))}

        sure = data(() if self._reads_at_random else sighting.files.read)
        seen = data(path for files in everything for path in (*files.read, *map(_source_of, files.imported)))
        incidental = contents.digests_of(sorted(seen - sure)[: contents.MAX_FILES], self._digest)
        digests = self._named(contents.by_folder(contents.digests_of(sure, self._digest)).items())
        digests |= self._named([*self._build.items(), *env_code.digests.items(), *other_code.digests.items()])
        more = {name: x for name, x in self._named(incidental.items()).items() if name not in digests}
        task = Task(
            files=dict(sorted((digests | more).items())),
            written=sorted(marks),
            facts=self._instance.facts | sighting.facts,
            can_be_tried=bool(self.trial),
            program=sighting.program,
            steps=sighting.steps,
        )
        knows_env = self.is_stock or bool(sighting.program and sighting.program.exact)
        knows_files = len(seen - sure) <= contents.MAX_FILES and all(map(contents.is_read_whole, incidental))
        is_complete = knows_env and knows_files and self._knows_other_code()
        return Found(task, more.keys(), bool(sighting.info), is_complete)

    def _knows_other_code(self) -> bool:
        """An object from Python has values that no file shows, and so has a variable of the environment."""
        settings = self._config.model_dump(exclude={"env": {"kwargs"}, "checkpoint": True, "logging": True})
        has_objects = any(map(imports.is_object, _other_code(self._config)))
        return self._other_code.is_whole and not (has_objects or self._lacks_code or names_in(settings))

    def _addresses(self) -> list[str]:
        wrappers = [str(next(iter(x), "") if isinstance(x, dict) else x) for x in self._config.env.wrappers]
        return [
            str(self._config.env.id).removeprefix(registered.PREFIX),
            *wrappers,
            *_other_code(self._config),
        ]

    @functools.cached_property
    def _other_code(self) -> Code:
        return Code(root for address in _other_code(self._config) for root in self._roots_at(address))

    @functools.cached_property
    def _env_roots(self) -> list[object]:
        """The code of the env and its wrappers, as far as it is known without building them."""
        if self.is_stock:
            return []
        roots = [*self._instance.code]
        with self._noting_failure():
            factory = self._source.factory(self._config)
            roots += [root for name in factory.wrapper_addresses() for root in self._roots_at(name)]
            constructor = factory.constructor
            if isinstance(constructor, SimulatorId) and constructor.prefix == "gymnasium-vector":
                constructor = registered.find(constructor.name)
            if isinstance(constructor, Registered):
                entry = constructor.spec.entry_point or constructor.spec.vector_entry_point
                roots += [sys.modules.get(constructor.name.rpartition(":")[0])]
                roots += [load_env_creator(entry) if isinstance(entry, str) else entry]
            else:
                roots += [constructor, self._source.python_env, _place_of(factory.address or "")]
        return roots

    @functools.cached_property
    def _instance(self) -> Sighting:
        """What a vector env shows that the user has made."""
        sighting = Sighting()
        if isinstance(self._source.python_env, Instance):
            sighting.note_env(self._source.python_env.env)
        return sighting

    @functools.cached_property
    def _build(self) -> dict[Path, str]:
        game = re.fullmatch(GAME_PATH, str(self._config.env.id))
        return contents.by_folder(contents.digests_of(contents.build_files(Path(game[2])))) if game else {}

    def _roots_at(self, address: str) -> list[object]:
        with self._noting_failure():
            return [imports.resolve(address, "a setting"), _place_of(address)]
        return []

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Training says what is wrong with code that cannot be imported. A finished run needs none."""
        try:
            yield
        except Exception:
            self._lacks_code = True

    def _named(self, digests: Iterable[tuple[Path | str, str]]) -> dict[str, str]:
        variables = names_in(self._config.model_dump())
        return {x if isinstance(x, str) else _name(x, variables): digest for x, digest in digests}


def _name(path: Path, variables: Iterable[str]) -> str:
    """Returns the name to store a file by. The text of a variable may be a secret, so it is never in one."""
    name = imports.within_packages(path) or paths.name_of(path)
    for variable in variables:
        if (text := os.environ.get(variable)) and (text in str(path) or Path(text).name in path.parts):
            return f"${{{variable}}} #{short_hash(name)}"
    return name


def _other_code(config: Config) -> list[str]:
    """Returns the addresses of a config's own networks, optimizers, schedules, losses and rewards."""
    return [
        value
        for key, value in dotted(config.model_dump(exclude={"env", "curriculum", "eval"})).items()
        if key.endswith(CODE_SETTINGS) and "_kwargs." not in key and isinstance(value, str) and ":" in value
    ]


def _place_of(address: str) -> object:
    """Returns the file or the module that an address names, which may only import the object."""
    place = address.rpartition(":")[0]
    return Path(place).expanduser() if place.endswith(".py") else sys.modules.get(place)


def _source_of(imported: Path) -> Path:
    with contextlib.suppress(ValueError):
        return Path(importlib.util.source_from_cache(imported))
    return imported
