import contextlib
import subprocess
import sys

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml.error import MarkedYAMLError

from ppo_jax.config import load
from ppo_jax.config.errors import SYNONYMS, section_type
from ppo_jax.config.load import dump_config, load_config, preset_names, validate_config
from ppo_jax.config.schema import Config, Origin, PPOConfig
from ppo_jax.config.values import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from ppo_jax.config.yaml import YamlError, read_yaml, write_yaml
from ppo_jax.errors import UsageError


@pytest.fixture
def loaded(tmp_path):
    def write_and_load(content, *overrides):
        path = tmp_path / "c.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return write_and_load


@pytest.fixture
def presets(tmp_path, monkeypatch):
    folder = tmp_path / "presets"
    folder.mkdir()
    (folder / "walker.yaml").write_text(
        "total_steps: 1e6\nenv: {id: Walker, kwargs: {a: 1}}\n"
        "ppo: {gamma: 0.9, clip: 0.1, clip_schedule: linear}"
    )
    monkeypatch.setattr(load, "_presets", lambda: folder)


def explicit_settings(config):
    return config.model_dump(exclude_unset=True)


def refusal(call, *args, **kwargs):
    with pytest.raises(UsageError) as caught:
        call(*args, **kwargs)
    message = str(caught.value)
    assert "\n" not in message and len(message) < 400
    return message


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3e-4", 0.0003), ("1e7", 1e7), ("1E7", 1e7), ("1_000_000", 10**6), ("+1e-3", 0.001), (".5", 0.5)],
        *[("-.5", -0.5), ("1.", 1.0), ("1.5e3", 1500.0), ("010", 10), ("089", 89), ("0x1f", 31)],
        *[("-.inf", -np.inf), ("1:30", "1:30"), ("2024-01-02", "2024-01-02"), ("'1e7'", "1e7"), ("=", "=")],
        *[("true", True), ("off", False), ("null", None), ("1.2.3", "1.2.3"), ("e5", "e5"), ("_", "_")],
        *[("Yes", True), ("y", "y"), ("!!str no", "no"), ("!!float 1", 1.0), (".5e3", 500.0)],
        *[("0o17", "0o17"), ("1_e5", "1_e5"), ("-_", "-_")],  # text that earlier releases stored unquoted
    ],
)
def test_values_read_alike_in_files_and_overrides(loaded, text, value):
    config = loaded(f"env:\n  kwargs:\n    a: {text}\n", f"env.kwargs.b={text}")
    for actual in (config.env.kwargs["a"], config.env.kwargs["b"]):
        assert (actual, type(actual)) == (value, type(value))


@pytest.mark.parametrize(
    "text",
    ["", "# nothing\n", "---\n", "ppo:\n", "ppo: {}\nenv:\n  kwargs:\n", "behaviors:\n  a:\n", "---\n---\n"],
)
def test_empty_is_like_absent(loaded, text):
    assert explicit_settings(loaded(text)) == {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(loaded, encoding):
    config = loaded("seed: 3\r\nenv:\r\n  id: café\r\n".encode(encoding))
    assert explicit_settings(config) == {"seed": 3, "env": {"id": "café"}}


def test_anchors_and_merge_keys(loaded):
    config = loaded(
        "ppo: &base {gamma: 0.9, clip: 0.1}\n"
        "behaviors:\n"
        "  a: {ppo: &other {clip: 0.3, epochs: 2}}\n"
        "  no: {ppo: {gamma: 0.5, <<: [*base, *other]}}\n",
        "ppo.clip=0.4",
    )
    assert config.behaviors["no"].ppo == {"gamma": 0.5, "clip": 0.1, "epochs": 2}
    assert config.ppo.clip == 0.4


def test_the_first_merged_section_wins_also_with_a_shared_base():
    text = "base: &base {k: 1}\na: &a {<<: *base}\nb: &b {<<: *base, k: 2, m: 3}\n"
    data, _ = read_yaml(text + "listed: {<<: [*a, *b]}\nrepeated:\n  <<: *a\n  <<: *b\n")
    assert data["listed"] == data["repeated"] == {"k": 1, "m": 3}


def test_each_use_of_an_alias_is_a_copy_and_each_key_has_its_line():
    data, lines = read_yaml("a: &a {&n 1: [2]}\nb: *a\nc: *n\n")
    assert data == {"a": {"1": [2]}, "b": {"1": [2]}, "c": 1}
    assert data["a"]["1"] is not data["b"]["1"]
    assert lines == {("a",): 1, ("a", "1"): 1, ("b",): 2, ("b", "1"): 1, ("c",): 3}


def test_pyyamls_own_loader_is_left_as_it_was():
    assert yaml.safe_load("[3e-4, 010]") == ["3e-4", 8]


def test_overrides(loaded):
    config = loaded(
        "ppo: {target_kl: 0.1, gamma: 0.9}\nenv: {kwargs: {a: 1}}\nnetwork:\n",
        *["network.hidden=[32,32]", "ppo.target_kl=null", "seed=bad", "seed=2", "ppo={epochs: 1e1}"],
        *["env.kwargs={}", "env.id=C:/x.py:Name", "logging.wandb={}"],
    )
    assert explicit_settings(config) == {
        "seed": 2,
        "env": {"id": "C:/x.py:Name"},
        "network": {"hidden": [32, 32]},
        "ppo": {"gamma": 0.9, "target_kl": None, "epochs": 10},
        "logging": {"wandb": {}},
    }
    assert config._origin == Origin("c", None)
    assert load_config()._origin is None


def test_env_files_become_absolute(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/c.yaml").write_text("env: {id: '../my env.py:E'}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert load_config("sub/c.yaml").env.id == f"{tmp_path}/my env.py:E"
    assert load_config("sub/c.yaml", ["env.id=[a] #1/e.py:E"]).env.id == f"{tmp_path}/[a] #1/e.py:E"
    assert load_config("sub/c.yaml", ["env={id: 'e.py:E'}"]).env.id == f"{tmp_path}/e.py:E"
    assert load_config(None, ["env.id=~/e.py:E"]).env.id == f"{tmp_path}/home/e.py:E"
    assert load_config(None, ["env.id=pkg.mod:E"]).env.id == "pkg.mod:E"


def test_a_preset_remembers_what_no_override_replaced(presets):
    config = load_config("walker", ["ppo.clip=0.1", "seed=1", "env.kwargs.b=2"])
    left = {"total_steps": 10**6, "env.id": "Walker", "env.kwargs.a": 1, "ppo.gamma": 0.9}
    assert config._origin == Origin("walker", left | {"ppo.clip_schedule": "linear"})
    assert preset_names() == ["walker"]


def test_every_shipped_preset_loads():
    assert "cartpole" in preset_names()
    assert all(load_config(name).env.id for name in preset_names())


def test_bad_sources(presets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yml").touch()
    assert "Did you mean walker?" in refusal(load_config, "wakler")
    assert "Did you mean walker?" in refusal(load_config, "walker.yaml")
    assert "Did you mean mine.yml?" in refusal(load_config, "mine.yaml")
    assert "no file sub/x.yaml" in refusal(load_config, "sub/x.yaml")
    assert "is a directory" in refusal(load_config, tmp_path)
    assert "env.id=Pendulum-v1" in refusal(load_config, "Pendulum-v1")
    assert "must be a list" in refusal(load_config, None, "seed=1")


BAD_FILES = [
    ("ppo:\n  gamma: 0.9\n  clip: 0.1\n  gamma: 0.8", "ppo.gamma is set twice, on lines 2 and 4"),
    ("ppo:\n  gama: 0.9", "line 2: ppo.gama is not a setting. Did you mean ppo.gamma?"),
    ("learning_rate: 1e-3", "Did you mean ppo.learning_rate?"),
    ("learning_rat: 1e-3", "Did you mean ppo.learning_rate?"),
    ("ppo: {every_steps: 1}", "checkpoint.every_steps or eval.every_steps"),
    ("ppo: {n_steps: 128}", "called ppo.rollout_steps"),
    ("ppo: {batch_size: 64}", "Here it is called ppo.minibatch_size"),
    ("max_steps: 5e5", "called total_steps"),
    ("ppo.gamma: 0.9", "`ppo: {gamma: ...}`"),
    ("zzz: 1", "The choices are: seed, total_steps"),
    ("seed: true", "seed=true must be a whole number"),
    ("ppo: {normalize_obs: 1}", "must be true or false"),
    ("ppo: {epochs: 2.5}", "ppo.epochs=2.5 must be a whole number"),
    ("\nppo: {gamma: 1.5}", "line 2: ppo.gamma=1.5 must be at most 1."),
    ("ppo: {clip: .inf}", "must be finite"),
    ("env: {params: {g: .nan}}", "env.params.g is NaN"),
    ("ppo: {target_kl: None}", "write null"),
    ("seed:", "seed=null must be a whole number. Give it a value"),
    ("seed: '3'", "without quotes"),
    ("total_steps: 1e30", "total_steps=1e+30 does not fit"),
    ("total_steps: " + "9" * 5000, "over 100 digits"),
    ("ppo:\n  gamma: 0,99", "ppo.gamma='0,99' must be a number. Write 0.99."),
    ("ppo:\n  gamma: 0,995", "Write 0.995."),
    ("total_steps: 1,000,000", "Write 1_000_000."),
    ("total_steps: 1.000.000", "Write 1_000_000."),
    ("total_steps: 1 000 000", "Write 1_000_000."),
    ("total_steps: 10M", "Write 10_000_000."),
    ("total_steps: 2.5k", "Write 2_500."),
    ("env:\n  params:\n    g: 9,81", "line 3: env.params.g='9,81' must be a number. Write 9.81."),
    ("env: {params: {g: 9,81}}", "env.params has 9,81"),
    ("network: {hidden: [1,024]}", "network.hidden has 1,024"),
    ("network: {hidden: 64}", "in brackets: [64]"),
    ("network: {hidden: [64, 0]}", "network.hidden[1]=0 must be at least 1"),
    ("network: {activation: ReLU}", "Did you mean relu?"),
    ("env: CartPole-v1", "such as env.id"),
    ("behaviors:\n  a:\n    ppo:\n      gamma: 2", "line 4: behaviors.a.ppo.gamma=2 must be at most 1"),
    ("behaviors: {a: {network: {hiden: [1]}}}", "Did you mean behaviors.a.network.hidden?"),
    ("behaviors: {a: {ppo: {ent_coef: 0}}}", "called behaviors.a.ppo.entropy_coef"),
    ("ppo:\n\tgamma: 0.9", "line 2: YAML does not allow a tab"),
    ("seed:1", "Write `seed: 1`"),
    ("seed = 1", "Write `seed: 1`"),
    ("seed:1\ntotal_steps: 5", "line 1: `seed:1` is not a key with a value"),
    ("total_steps: 5\nseed:1\nppo: {}", "line 2: `seed:1` is not a key with a value"),
    ("ppo:\n  gamma:0.9", "Write `gamma: 0.9`"),
    ("env: {kwargs: {size:3}}", "Write `size: 3`"),
    ("seed:\xa01\ntotal_steps: 5", "line 1: there is a no-break space"),
    ("ppo:\n\xa0\xa0gamma: 0.9", "line 2: there is a no-break space"),
    ("```yaml\nseed: 1\n```", "Markdown"),
    ("seed: 1\n---\nseed: 2", "line 3: a second YAML document"),
    ("seed: !!python/object/apply:int [1]", "the tag !!python/object/apply:int is not allowed on seed"),
    ("network: {hidden: !!python/tuple [1]}", "not allowed on network.hidden"),
    ("network:\n  hidden: [64,\nseed: 1", "opens on line 2"),
    ('env: {id: "C:\\my.py:E"}', "single quotes"),
    ("network:\n  hidden: [64,\n\n", "opens on line 2"),
    ("seed: 1\nenv: {id: 'a}\n\n", "opens on line 2"),
    ("seed: !!int 1.5", "the tag !!int is not allowed on seed"),
    ("seed: *nowhere", "undefined alias"),
    ("behaviors: {Ball: {trainer_type: ppo}}", "config of Unity ML-Agents"),
    ("behaviors: {Ball: {hyperparameters: {beta: 0.1}}}", "config of Unity ML-Agents"),
    ("default_settings: {max_steps: 5}", "config of Unity ML-Agents"),
    ("default: {trainer: ppo, beta: 0.1}", "config of Unity ML-Agents"),
    ("A-v0: {n_timesteps: 5, policy: MlpPolicy}", "ppo-jax import-config"),
    ("network: {hidden: {pi: [32], vf: [256, 256]}}", "Give one list for both"),
    ("network: {hidden: [{pi: [32], vf: [64]}]}", "Give one list for both"),
    ("seed: &a 1\ntotal_steps: &a 2", "line 2: the anchor &a is set twice"),
    ("ppo: {<<: {clip: 0.1}, gamma: 0.9, gamma: 0.8}", "ppo.gamma is set twice"),
    ("env:\n  kwargs:\n    : 1", "line 3: a key must be a plain name"),
    ("%YAML 1.3\n---\nseed: 1", "not valid YAML"),
    ("- seed: 1", "not a set of settings"),
    (b"env: {id: caf\xe9}", "Save it as UTF-8"),
]


@pytest.mark.parametrize(("text", "expected"), BAD_FILES, ids=[repr(text[:30]) for text, _ in BAD_FILES])
def test_bad_files_name_the_cause(loaded, text, expected):
    message = refusal(loaded, text)
    assert "c.yaml" in message and expected in message


def test_hints_do_not_depend_on_the_parsers_wording(loaded, monkeypatch):
    original = MarkedYAMLError.__init__

    def reworded(self, context=None, context_mark=None, problem=None, problem_mark=None):
        original(self, context and "context", context_mark, "problem", problem_mark)

    monkeypatch.setattr(MarkedYAMLError, "__init__", reworded)
    for text, expected in BAD_FILES:
        if expected != "undefined alias":  # which is the parser's own text
            assert expected in refusal(loaded, text)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("ppo.gamma=2", "override ppo.gamma=2: ppo.gamma=2 must be at most 1"),
        ("pop.gamma=1", "override pop.gamma=1: pop is not a setting. Did you mean ppo?"),
        ("gamma=1", "Did you mean ppo.gamma?"),
        ("seed", "Write key=value"),
        ("seed=", "the value is missing"),
        ("ppo..gamma=1", "empty part"),
        ("seed.x=1", "must be a whole number"),
        ("network.hidden=32,32", "[32, 32]"),
        ("network.hidden.0=32", "the whole list"),
        ("network.hidden=[32", "not valid YAML"),
        ("logging.wandb=true", "logging.wandb.project"),
        ("logging.wandb=false", "To turn it off, write null."),
        ("network.hidden=dict(pi=[32],vf=[64])", "Give one list for both"),
        ("network.hidden=2x64", "List the width of each layer"),
        ("network.hidden=(8,16)", "in brackets: [8, 16]."),
        ("network.hidden=[64 128]", "Put commas between"),
        ("network.critic_only=state2", "in brackets: [state2]."),
        ("env.wrappers=a.b:C", "in brackets: [a.b:C]."),
        ("env.wrappers.0=a", "Give the whole list."),
        ("env=gymnasium:Hopper-v5", "such as env.id."),
        ("env.num_envs=auto", "write null"),
        ("ppo.max_grad_norm=0", "write null"),
        ("ppo.gamma=none", "leave it out for the default"),
        ("ppo.gamma=0.9.9", "Numbers look like"),
        ("ppo.epochs=1,5", "Numbers look like"),
        ("seed=1,500k", "Numbers look like"),
        ("seed=1,500", "Write 1_500."),
        ("ppo.learning_rate=lin_3e-4", "set ppo.learning_rate_schedule to linear"),
        ("network.activation=gelu", "The choices are: tanh, relu, elu, swish."),
        ("network.activation=SiLU", "Did you mean swish?"),
        ("ppo.kl_coef=1", "no KL penalty"),
        ("device=cpu", "JAX_PLATFORMS"),
        ("eval.steps=4", "Did you mean eval.every_steps?"),
        ("network.memory.layers=2", "The choices are: cell"),
        ("behaviors.a.gamma=0.9", "Did you mean behaviors.a.ppo.gamma?"),
        ("behaviors.a.max_steps=9", "called behaviors.a.total_steps"),
    ],
)
def test_bad_overrides_name_the_cause(loaded, override, expected):
    message = refusal(loaded, "ppo: {gamma: 0.9}", override, "total_steps=5")
    assert expected in message and "c.yaml" not in message


def test_an_ml_agents_config_is_sent_to_the_converter(loaded):
    assert "ppo-jax import-config" in refusal(loaded, "env_settings: {}")


def test_an_envs_file_in_place_of_a_config_is_named(tmp_path):
    (file := tmp_path / "maze.py").write_text("class Maze:\n    size: int = 3\n")
    assert f"env.id={file}:Name" in refusal(load_config, file)


def test_a_url_is_not_made_into_a_local_path(loaded):
    assert loaded("behaviors: {a: {init_from: 's3://bucket/a'}}").behaviors["a"].init_from == "s3://bucket/a"


def test_text_that_looks_like_another_value_is_kept_with_a_warning(loaded, monkeypatch):
    monkeypatch.setattr(load.console, "warn", (warned := []).append)
    config = loaded("env:\n  kwargs:\n    g: 9,81\n    goal: None\n    size: 4k\n    mode: none")
    assert config.env.kwargs == {"g": "9,81", "goal": "None", "size": "4k", "mode": "none"}
    assert warned == [
        "env.kwargs.g is the text '9,81'. For a number, write 9.81.",
        "env.kwargs.goal is the text 'None'. For Python's None, write null.",
    ]


def test_a_files_mistake_is_not_attributed_to_an_override(loaded):
    assert "c.yaml, line 1: ppo.clip=0" in refusal(loaded, "ppo: {clip: 0}", "ppo.gamma=0.9")


def test_every_synonym_points_at_a_setting():
    for key in SYNONYMS.values():
        section = Config
        for name in key.split("."):
            assert name in section.model_fields
            section = section_type(section.model_fields[name].annotation)


def bomb(first, use):
    levels = [f"a{i}: &a{i} " + use.format(", ".join([f"*a{i - 1}"] * 9)) for i in range(1, 10)]
    return "{" + ", ".join([f"a0: &a0 {first}", *levels]) + "}"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        pytest.param("[" * 100_000, "16 levels", id="deep"),
        pytest.param("&a {b: *a}", "contain themselves", id="cycle"),
        pytest.param("&a {<<: *a}", "contain themselves", id="merge cycle"),
        pytest.param(bomb("[1]", "[{}]"), "10,000 values", id="aliases"),
        pytest.param(bomb("{x: 1}", "{{<<: [{}]}}"), "10,000 values", id="merges"),
        pytest.param(bomb("x" * 5000, "[{}]"), "100,000 characters", id="text"),
        pytest.param("[" + "1, " * MAX_VALUES + "]", "10,000 values", id="long"),
        pytest.param("x" * MAX_BYTES, "1 MiB", id="big"),
    ],
)
def test_limits_hold_in_files_and_overrides(loaded, value, expected):
    assert expected in refusal(loaded, f"env:\n  kwargs: {value}")
    assert expected in refusal(load_config, None, [f"env.kwargs={value}"])


def test_the_depth_limit_is_exact(loaded):
    deepest = load_config(None, ["env.kwargs" + ".a" * (MAX_DEPTH - 2) + "=1"])
    assert loaded(dump_config(deepest)) == deepest
    assert "16 levels" in refusal(load_config, None, ["env.kwargs" + ".a" * (MAX_DEPTH - 1) + "=1"])
    assert "16 levels" in refusal(load_config, None, ["a." * 5000 + "a=1"])


def test_constructors_take_tuples_numpy_and_sections():
    config = Config(
        seed=np.int64(3),
        network={"hidden": (np.int32(8), 8), "shared": np.True_},
        env={"params": {"goal": np.array([0.5, 1.0]), "size": (1, 2)}},
        ppo=PPOConfig(gamma=np.float32(0.5)),
    )
    assert explicit_settings(config) == {
        "seed": 3,
        "network": {"hidden": [8, 8], "shared": True},
        "env": {"params": {"goal": [0.5, 1.0], "size": [1, 2]}},
        "ppo": {"gamma": 0.5},
    }
    assert config != Config() and Config(seed=0) == Config()


def test_constructors_raise_the_same_messages():
    assert refusal(Config, ppo={"gamma": 2}) == "ppo.gamma=2 must be at most 1."
    assert refusal(PPOConfig, gama=1) == "gama is not a setting. Did you mean gamma?"
    assert "Did you mean ppo.gamma?" in refusal(Config, env={"gamma": 1})
    assert "behaviors.a.ppo.clip=0" in refusal(Config, behaviors={"a": {"ppo": {"clip": 0}}})
    assert "env.kwargs.f=" in refusal(Config, env={"kwargs": {"f": print}})
    assert "10,000 values" in refusal(Config, env={"kwargs": {"map": np.broadcast_to(0, (10**5, 10**5))}})
    assert "keys must be text" in refusal(validate_config, {1: 2})
    assert "self is not a setting" in refusal(validate_config, {"self": 2})


LOOKALIKES = [
    "1e7",
    "3e-4",
    "010",
    "089",
    "1_0",
    "1:30",
    "true",
    "no",
    "null",
    "~",
    "",
    "<<",
    "=",
    ".5",
    "a:b",
]
texts = st.sampled_from(LOOKALIKES) | st.text(max_size=8) | st.text("019eE.+-_:, #\n\x85\xa0", max_size=6)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | texts
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(texts, v, max_size=3), max_leaves=8
)


@given(st.dictionaries(texts, values, max_size=3), texts, st.floats(0, 1), st.integers(1, 2**62))
def test_a_dump_loads_back(tmp_path_factory, kwargs, text, gamma, steps):
    config = Config(
        total_steps=steps,
        env={"kwargs": kwargs},
        ppo={"gamma": gamma},
        behaviors={text: {"ppo": {"gamma": gamma}}},
        logging={"wandb": {"project": text}},
    )
    path = tmp_path_factory.getbasetemp() / "dump.yaml"
    path.write_text(dump_config(config), encoding="utf-8")
    again = load_config(path)
    assert again == config
    assert repr(again) == repr(config)  # == takes true for 1, and 1 for 1.0


@given(st.dictionaries(texts, values, max_size=3))
def test_a_dump_means_the_same_in_yaml_1_1(data):
    assert repr(yaml.safe_load(write_yaml(data))) == repr(data)


def test_a_version_line_changes_no_value():
    assert read_yaml("%YAML 1.1\n---\n[010, y, 1:30, 3e-4]")[0] == [10, "y", "1:30", 0.0003]


def test_a_dump_has_every_setting_in_order():
    dumped, _ = read_yaml(dump_config(Config(ppo={"clip": 0.1, "epochs": 2})))
    assert list(dumped) == list(Config.model_fields)
    assert list(dumped["ppo"]) == list(PPOConfig.model_fields)


PIECES = [
    *"[]{},:-?#|>'\"\\\t\n =%",
    ": ",
    "\n  ",
    "&a ",
    "*a",
    "<<",
    "!!int ",
    "!!set ",
    "!x ",
    "a",
    "1",
    "---",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_text_is_read_or_refused_politely(text):
    with contextlib.suppress(YamlError):
        read_yaml(text.encode())
    try:
        config = load_config(None, [f"env.kwargs.x={text}"])
    except UsageError as error:
        assert str(error).startswith("override env.kwargs.x=") and "\n" not in str(error)
    else:
        assert list(config.env.kwargs) == ["x"]


def test_settings_and_logs_do_not_import_jax():
    modules = "ppo_jax.config.load, " + ", ".join(
        f"ppo_jax.loggers.{name}" for name in ("tensorboard", "progress", "wandb")
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True
    )
