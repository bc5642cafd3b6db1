"""Independent normal weights whose predictions come from moments, not from draws."""

from dataclasses import dataclass

from dubiety import data
from dubiety.data import Inputs
from dubiety.families import Family, LocationScale
from dubiety.network.moments import Moments
from dubiety.posteriors.variational import Variational
from dubiety.predictive import Blocks
from dubiety.storage import storable


@storable
@dataclass(eq=False, repr=False, kw_only=True)
class Propagated(Variational):
    """Predicts one normal for each row. The one row of `levels` gives the expected noise."""

    def _blocks(self, x: Inputs) -> Blocks:
        predictor = self.predictor
        moments = Moments(predictor.network, "pbp")
        weights = moments.weights(self.q.mean, self.q.variance)

        def make(rows: slice) -> Family:
            found = moments.forward(weights, data.take(x, rows)).to(self.levels.device)
            predictor.require_finite(found)
            mean, doubt = found.chunk(2)
            noise = predictor.likelihood.given(mean, self.levels)
            assert isinstance(noise, LocationScale)
            scale = (noise.variance + doubt).sqrt()
            return predictor.outward(LocationScale(mean, scale, latent_variance=doubt))

        return Blocks(make, data.count(x), 24 * int(moments.table[-1, 1]), 1 << 14)
