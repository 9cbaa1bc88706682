"""Systems that no preset simulates, and the real tracks, as options for `nri/default`."""

import numpy as np
import pandas as pd
from scipy.io import loadmat

from benchmarks.harness import real

FRAMES, SUBSTEPS, STEP = 49, 20, 0.005


def spring(offset, drift):
    return 0.15 * offset


def repulsion(offset, drift):
    return -0.4 * offset / (np.square(offset).sum(-1, keepdims=True) + 0.3)


def bond_with_drag(offset, drift):
    distance = np.linalg.norm(offset, axis=-1, keepdims=True) + 1e-9
    return 0.5 * np.tanh(distance - 1) * offset / distance + 0.1 * drift


def particles(forces, shares, *, symmetric, objects=5, sequences=2000, noise=0.0, velocities=True, seed=0):
    """Simulate particles whose edges of type k + 1 exert forces[k]. Type 0 exerts none."""
    random = np.random.default_rng(seed)
    edges = random.choice(len(shares), (sequences, objects, objects), p=shares)
    edges = (
        np.triu(edges, 1) + np.triu(edges, 1).swapaxes(1, 2) if symmetric else edges * (1 - np.eye(objects, dtype=int))
    )
    position, velocity = random.normal(0, [[[[0.8]]], [[[0.4]]]], (2, sequences, objects, 2))
    sequence, sender, receiver = np.nonzero(edges)
    kinds = edges[sequence, sender, receiver]
    states = []
    for _ in range(FRAMES):
        states.append(np.concatenate([position, velocity], axis=-1))
        for _ in range(SUBSTEPS):
            offset, drift = (part[sequence, sender] - part[sequence, receiver] for part in (position, velocity))
            force = sum((kinds == kind)[:, None] * law(offset, drift) for kind, law in enumerate(forces, 1))
            for axis in range(2):
                total = np.bincount(sequence * objects + receiver, force[:, axis], sequences * objects)
                velocity[..., axis] += STEP * total.reshape(sequences, objects)
            position += STEP * velocity
    states = np.stack(states, axis=1)[..., : 4 if velocities else 2]
    return {"states": states + noise * random.normal(size=states.shape), "edges": edges}


def with_gaps(arrays, share, seed=0):
    hidden = np.random.default_rng(seed).random(arrays["states"].shape[:3]) < share
    return arrays | {"states": np.where(hidden[..., None], np.nan, arrays["states"])}


def consensus(objects=6, sequences=2000, seed=0):
    """Noisy first-order opinions, one number an object, with sparse one-way influence."""
    random = np.random.default_rng(seed)
    edges = (random.random((sequences, objects, objects)) < 0.25) * (1 - np.eye(objects, dtype=int))
    states = [random.normal(size=(sequences, objects))]
    for _ in range(FRAMES - 1):
        now = states[-1]
        pull = (edges * np.tanh(now[:, :, None] - now[:, None, :])).sum(1)
        states.append(now + 0.2 * pull - 0.05 * now + 0.3 * random.normal(size=now.shape))
    return {"states": np.stack(states, axis=1)[..., None], "edges": edges}


def ring(objects=800, sequences=20, seed=0):
    """Masses on a ring, each of whose four nearest may pull on it. Those are the candidate edges."""
    random = np.random.default_rng(seed)
    receiver = np.repeat(np.arange(objects), 4)
    sender = (receiver + np.tile([-2, -1, 1, 2], objects)) % objects
    joined = random.random((sequences, len(sender))) < 0.5
    position, velocity = random.normal(size=(2, sequences, objects, 2))
    states = []
    for _ in range(FRAMES):
        states.append(np.concatenate([position, velocity], axis=-1))
        for _ in range(SUBSTEPS):
            pull = joined[..., None] * (position[:, sender] - position[:, receiver])
            velocity += STEP * (0.3 * pull.reshape(sequences, objects, 4, 2).sum(2) - 0.3 * position)
            position += STEP * velocity
    edges = np.zeros((sequences, objects, objects), dtype=np.uint8)
    edges[:, sender, receiver] = joined
    arrays = {"states": np.stack(states, axis=1), "edges": edges}
    return {"data.path": arrays, "data.candidate_edges": np.stack([sender, receiver], axis=1)}


def walks():
    with np.load(real("cmu_mocap", "joint_positions.npz")) as file:
        trials = [file[name] for name in file if name.startswith("35_")]
        states = np.full((len(trials), max(map(len, trials)), 31, 3), np.nan)
        for padded, trial in zip(states, trials, strict=True):
            padded[-len(trial) :] = trial
        return {"states": states, "object_names": file["joint_names"]}


def netsim(name):
    file = loadmat(real("netsim", f"{name}.mat"))
    subjects, nodes = file["net"].shape[:2]
    return {"states": file["ts"].reshape(subjects, -1, nodes, 1), "edges": file["net"] > 0}


def pedestrians(name):
    return pd.read_csv(real("eth_ucy", f"{name}.txt"), sep="\t", names=["frame", "id", "x", "y"])


def football(name):
    columns = {"data.time_column": "frame", "data.object_column": "player", "data.feature_columns": ["x", "y"]}
    return {"data.path": real("football_lastrow", name), **columns}


HALF = [0.5, 0.5]
NEW_SYSTEMS = {
    "one_way": lambda: {"data.path": particles([spring], HALF, symmetric=False)},
    "bond_with_drag": lambda: {"data.path": particles([bond_with_drag], [0.7, 0.3], symmetric=False)},
    "three_types": lambda: {
        "data.path": particles([spring, repulsion], [1 / 3] * 3, symmetric=True),
        "model.edge_types": 3,
    },
    "noisy": lambda: {"data.path": particles([spring], HALF, symmetric=True, noise=0.03)},
    "positions_only": lambda: {"data.path": particles([repulsion], HALF, symmetric=True, velocities=False)},
    "noisy_positions": lambda: {"data.path": particles([spring], HALF, symmetric=True, velocities=False, noise=0.003)},
    "gaps": lambda: {"data.path": with_gaps(particles([spring], HALF, symmetric=False), 0.1)},
    "consensus": lambda: {"data.path": consensus()},
    "twenty_objects": lambda: {
        "data.path": particles([spring], [0.8, 0.2], symmetric=False, objects=20, sequences=300)
    },
    "ring_800": lambda: ring() | {"model.edge_steps": 500},
}
REAL_TRACKS = {
    "walks": lambda: {"data.path": walks()},
    "football_barcelona": lambda: football("Real_vs_Barcelona_Calma.csv"),
    "football_liverpool": lambda: football("LIV_[2]-1_CHE.csv"),
    "eth": lambda: {"data.path": pedestrians("biwi_eth")},
    "hotel": lambda: {"data.path": pedestrians("biwi_hotel")},
    "zara": lambda: {"data.path": pedestrians("crowds_zara01")},
    "netsim_5": lambda: {"data.path": netsim("sim1"), "model.shared_graph": True},
    "netsim_10": lambda: {"data.path": netsim("sim2"), "model.shared_graph": True},
}
