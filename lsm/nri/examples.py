"""The DataModule of the simulated systems."""

import dataclasses

import numpy as np

from lsm import options
from lsm.memory import require_memory
from lsm.nri import recordings, windows
from lsm.nri.data import WindowData
from lsm.nri.simulators import System, feature_names, simulate
from lsm.options import Count, Several
from lsm.training.data import Schema, fingerprint
from lsm.training.noise import derive_seed
from lsm.training.splits import split_groups

IDENTITY = ("system", "objects", "simulations", "frames", "horizon", "seed")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SimulatedData(WindowData):
    """Simulations that run on for `horizon` frames after the observed ones, to score forecasts."""

    system: System = "springs"
    """The system to simulate."""
    objects: Several = 5
    """Objects in each simulation."""
    simulations: Count = 4000
    """Simulations in all splits together."""
    frames: Several = 49
    """Observed frames in each."""

    def read(self, fitted: Schema | None) -> None:
        self.future_frames = self.horizon
        length = self.frames + self.horizon
        size = 200.0 * self.simulations * self.objects * (length + self.objects)
        require_memory(size, "Simulating", "Lower --data.simulations or --data.objects.")
        # Not of the content, whose last digits depend on the processor.
        self.fingerprint = fingerprint(options.values(self)[name] for name in IDENTITY)
        # With the seed alone, a smaller set would repeat the first simulations of the training set.
        seed = derive_seed(self.fingerprint)
        states, edges = simulate(self.system, self.simulations, self.objects, length, seed)
        arrays = {"states": states, "edges": edges, "feature_names": feature_names(self.system)}
        source = recordings.from_arrays(arrays, None)
        source.name = f"Simulated {self.system}"
        if self.is_new(fitted):
            split = self.all_test(self.simulations)
        else:
            rows = np.arange(self.simulations)
            split = split_groups(rows, self.val_fraction, self.test_fraction, self.seed, "simulations")
        self.arrange(source, windows.whole_sequences(source.lengths(), split), fitted, None)
        self.settle_batch_size()
