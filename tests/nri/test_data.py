import numpy as np
import pandas as pd
import pytest
import torch

from lsm.errors import InputError
from lsm.nri.data import TrajectoryData
from lsm.nri.simulators import simulate
from tests.support import springs


def recording(frames, objects=2):
    """One sequence whose first feature is the frame's number."""
    states = np.random.default_rng(0).normal(size=(1, frames, objects, 2))
    states[..., 0] = np.arange(frames)[:, None]
    return {"states": states}


def long_table(states):
    sequence, frame, which = np.indices(states.shape[:3]).reshape(3, -1)
    table = pd.DataFrame(states.reshape(-1, states.shape[-1]).astype(float), columns=["x", "y", "vx", "vy"])
    return table.assign(sequence=sequence, time=100 + frame * 0.04, object=[f"{name:03}" for name in which])


@pytest.mark.parametrize(
    ("frames", "starts"), [(49, [0]), (50, [0, 1]), (51, [0, 2]), (100_001, [*range(0, 99_952, 49), 99_952])]
)
def test_windows_cover_a_recording(frames, starts):
    data = TrajectoryData(path=recording(frames), window=49, val_fraction=0, test_fraction=0).load()

    assert data.content.states[:, :, 0, 0].tolist() == [list(range(start, start + 49)) for start in starts]


@pytest.mark.parametrize("frames", [49, 50, 51])
def test_a_recording_too_short_to_hold_out_names_the_option(frames):
    with pytest.raises(InputError, match=r"--data\.window"):
        TrajectoryData(path=recording(frames), window=49).load()


@pytest.mark.parametrize("seed", range(12))
def test_splits_share_no_frame_and_leave_none_out(seed):
    frames, window = np.random.default_rng(seed).integers([60, 4], [900, 20])
    data = TrajectoryData(path=recording(frames), window=int(window), stride=int(1 + seed % window)).load()

    seen = [set(data.fetch(data.rows(split)).states[..., 0].flatten().tolist()) for split in ("train", "val", "test")]

    assert all(seen)
    assert sorted(frame for part in seen for frame in part) == list(range(frames))


def test_a_shuffled_long_table_is_the_array_and_missing_rows_are_gaps():
    states = springs()["states"]
    long_table(states).drop(index=7).sample(frac=1, random_state=0).sort_values("sequence", kind="stable").to_csv(
        "t.csv", index=False
    )
    states[0, 2, 1] = np.nan

    data = TrajectoryData(path="t.csv").load()

    np.testing.assert_allclose(data.content.states, states, atol=1e-6)
    assert data.schema["objects"] == ["000", "001", "002"]
    assert data.schema["positions"] == [0, 1]


def test_objects_that_come_and_go_take_slots_only_while_present():
    rows = [
        (10 * frame, person, frame + person, frame**0.5)
        for person in range(40)
        for frame in range(5 * person, 5 * person + 12)
    ]

    data = TrajectoryData(path=pd.DataFrame(rows, columns=["frame", "id", "x", "y"]), window=10).load()

    assert data.roster.shape[1] <= 5
    assert data.roster[3].tolist()[:4] == [4, 5, 6, 7]
    assert data.content.states[3, :, 3, 0].nan_to_num(-1).tolist() == [-1] * 5 + [42, 43, 44, 45, 46]


def test_map_coordinates_keep_their_digits():
    states = springs()["states"].astype(np.float64)

    near, far = (TrajectoryData(path={"states": states + np.array([offset, 0, 0, 0])}).load() for offset in (0, 5e6))

    torch.testing.assert_close(far.content.states.diff(dim=1), near.content.states.diff(dim=1), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("system", "positions", "needs_change"), [("charged", [0, 1], False), ("kuramoto", [0, 1], True)]
)
def test_coordinates_and_the_need_for_history_are_found_from_the_data(system, positions, needs_change):
    schema = TrajectoryData(path={"states": simulate(system, 50, 4, 20, 0).states}).load().schema

    assert (schema["positions"], bool(schema["scaling"]["needs_change"])) == (positions, needs_change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="sequence"), "row 49 repeats object '000'.*--data.sequence_column"),
        (lambda table: table.drop(columns="time"), "no column 'time'.*--data.time_column"),
        (lambda table: table.assign(time=table["time"].replace(100.2, 100.22)), "Resample"),
        (
            lambda table: table.assign(vy=table["vy"].where(table["object"] != "001")),
            "'vy' has no value for object '001'",
        ),
        (lambda table: table.assign(x=["oops", *table["x"][1:]]), "row 1, column 'x' holds 'oops'"),
    ],
)
def test_a_faulty_table_is_refused_by_place(change, message):
    with pytest.raises(InputError, match=message):
        TrajectoryData(path=change(long_table(springs()["states"]))).load()


def test_a_graph_that_cannot_fit_is_refused_with_an_estimate():
    states = np.random.default_rng(0).normal(size=(5, 4, 30_000, 1))

    with pytest.raises(InputError, match=r"needs about [\d,]+ GB.*--data.candidate_edges"):
        TrajectoryData(path={"states": states}).load()
