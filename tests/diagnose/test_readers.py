"""These tests check that a recording reads the same in every format, and that a bad one is refused."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ppo_jax as pj
from ppo_jax.diagnose.readers import read_recording

SHAPES = {"obs.arm": (2,), "obs.grip": ()}


def as_csv(table, mark=",", header="", start="", end="\n"):
    lines = (start + mark.join(map(repr, row)) for row in table.tolist())
    return header + end.join(line.replace(".", ",") if mark == ";" else line for line in lines)


FORMS = {
    "plain.csv": as_csv,
    "excel.csv": lambda x: as_csv(x, header="\ufeffarm x,arm y,grip\r\n", end="\r\n") + "\r\n,,\r\n",
    "german.csv": lambda x: as_csv(x, ";", "Größe;Höhe;Griff\n"),
    "steps.tsv": lambda x: as_csv(x, "\t", "Step\ta\tb\tc\n", "7\t"),
    "titled.csv": lambda x: as_csv(x, header="Run of 3 May\n\n# recorded in the game\nx,y,grip\nm,m,N\n"),
    "logged.csv": lambda x: as_csv(
        x, header="level,Time,reward,action[0],action_1,x,y,grip\n", start="cave,1,2,3,4,"
    ),
    "pandas.csv": lambda x: as_csv(x, header=",0,1,2\n", start="7,"),
    "savetxt.txt": lambda x: as_csv(x, " ", "# step x y grip\n", "7 ") + " \n# the end, at last\n",
    "sep.csv": lambda x: as_csv(x, ";", 'sep=;\n"arm\nx";arm y;grip\n'),
    "quote.csv": lambda x: as_csv(x, header='# "a remark, 3, with one quote\n'),
    "rows.jsonl": lambda x: "\n".join(map(json.dumps, x.tolist())),
    "named.jsonl": lambda x: "\n".join(
        json.dumps({"t": 1, "obs": {"grip": row[2], "arm": row[:2]}}) for row in x.tolist()
    ),
}


@given(arrays(float, (20, 3), elements=st.floats(-1e9, 1e9)), st.sampled_from([*FORMS, "named.npz"]))
def test_a_recording_reads_the_same_however_it_was_saved(tmp_path_factory, table, name):
    path = tmp_path_factory.mktemp("recording") / name
    if name in FORMS:
        path.write_bytes(FORMS[name](table).encode())
    else:
        np.savez(path, arm=table[:, :2], grip=table[:, 2], reward=table)
    np.testing.assert_equal(read_recording(path, SHAPES), {"obs.arm": table[:, :2], "obs.grip": table[:, 2]})


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*'012.,;\t |"#x\n\0', "# ", "#N/A", "step"]), max_size=12).map("".join),
    st.sampled_from([None, "1-3", "x,2,3"]),
)
def test_any_text_above_the_rows_leaves_them_as_they_are_or_is_refused(tmp_path_factory, text, columns):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(f"{text}\n" + "4.5,5,6\n" * 20)
    with contextlib.suppress(pj.UsageError):
        assert read_recording(path, {"obs": (3,)}, columns)["obs"][-20:].tolist() == [[4.5, 5, 6]] * 20


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"1,2\n" * 30, "2 numbers in each observation, and the model takes 3"),
        ("a.csv", b"1,2,3\n1,#REF!,3\n", "line 2, column 2: '#REF!'"),
        ("a.csv", b",0.5,3\n1,2,3\n", "line 1, column 1: '' is not"),
        ("a.csv", b"1,2,3\n1,2\n", "line 2 has 2 cells"),
        ("a.csv", b"1,2,3\n", "has 1 observations"),
        # Either `step` is a feature or a feature is missing, and the file does not say which.
        (
            "a.csv",
            b"step,x,y\n" + b"1,2,3\n" * 30,
            "has 2 numbers.*column 1, for its header 'step'.*--columns",
        ),
        # Either `action_cooldown` or `score` may be the third feature.
        ("a.csv", b"x,y,action_cooldown,score\n" + b"1,2,3,4\n" * 30, "'score'. Choose .*--columns"),
        ("a.csv", b"x,y,reward\n" + b"1,2,3\n" * 30, "header 'reward'. A feature is missing"),
        # Either `time` or `score` may be a feature.
        ("a.csv", b"x,time,v,score\n" + b"1,2,3,4\n" * 30, "between its features.*'time'.*--columns"),
        ("a.csv", b"#DIV/0!,2,3\n" + b"1,2,3\n" * 30, "line 1, column 1: '#DIV/0!'"),
        ("a.csv", b"x,y,z\n#N/A,#N/A,#DIV/0!\n" + b"1,2,3\n" * 30, "line 2, column 1: '#N/A'"),
        ("a.csv", b"(1:2:3)\n" * 30, "no line of numbers. Its last is '.1:2:3.'"),
        ("a.csv", b"1,5%,3\n" * 30, "column 2, since '5%' is not a plain number"),
        ("a.csv", b"0,5;1.234;3\n" * 30, r"'0,5' \(line 1, column 1\) and '1.234'.*one decimal mark"),
        ("a.csv", b"", "has 0 observations"),
        ("a.csv", "1,2,3\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"[1,2,3]\n[1,2", "line 2"),
        ("a.jsonl", b"[1,2,3]\n[1,2]", "one shape"),
        ("a.npz", b"junk", "numpy.savez"),
        ("a.xlsx", b"", "not a .csv"),
    ],
)
def test_a_bad_recording_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pj.UsageError, match=message):
        read_recording(tmp_path / name, SHAPES)


def test_a_header_that_only_starts_like_a_reserved_one_is_a_feature(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("step,time_left,action_cooldown,grip,reward\n" + "1,2,3,4,5\n" * 20)
    recording = read_recording(tmp_path / "a.csv", SHAPES)
    np.testing.assert_equal(recording, {"obs.arm": [[2, 3]] * 20, "obs.grip": [4] * 20})
    assert "Read as features: 'time_left', 'action_cooldown', 'grip'. Skipped" in capsys.readouterr().err


def test_the_default_output_of_savetxt(tmp_path):
    table = np.arange(-30, 30).reshape(20, 3) / 7
    np.savetxt(tmp_path / "a.csv", table)
    np.testing.assert_equal(read_recording(tmp_path / "a.csv", {"obs": (3,)})["obs"], table)


@pytest.mark.parametrize(
    ("header", "row", "count", "notice"),
    [
        ("0,1,2", "1,2,3.0", 20, "read as a header"),
        ("0,1,2,reward", "1,2,3,4", 20, "Skipped: column 4"),
        ("0,1,2", "1,2,3", 21, "read as an observation"),
    ],
)
def test_a_header_of_column_numbers(tmp_path, capsys, header, row, count, notice):
    (tmp_path / "a.csv").write_text(f"{header}\n" + f"{row}\n" * 20)
    obs = read_recording(tmp_path / "a.csv", {"obs": (3,)})["obs"]
    assert len(obs) == count and obs[-1].tolist() == [1, 2, 3] and notice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("x, time, v", [10, 20, 30]),
        ("score,1-2", [40, 10, 20]),
        ("3,2,1", [30, 20, 10]),
        ("x,v", "names 2 columns, and the model takes 3"),
        ("x,v,scor", "Did you mean score"),
        ("0-2", "the columns 1 to 4"),
        ("x,1,v", "twice"),
    ],
)
def test_columns_are_chosen_by_header_or_by_number(tmp_path, columns, expected):
    (path := tmp_path / "a.csv").write_text("x,time,v,score\n" + "10,20,30,40\n" * 20)
    if isinstance(expected, str):
        with pytest.raises(pj.UsageError, match=expected):
            read_recording(path, {"obs": (3,)}, columns)
    else:
        assert read_recording(path, {"obs": (3,)}, columns)["obs"].tolist() == [expected] * 20


def test_a_recording_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", obs=np.array([print], object))
    with pytest.raises(pj.UsageError, match="allow_pickle"):
        read_recording(tmp_path / "a.npz", SHAPES)
