"""`transformers serve` for our models: python -m fla.serve FOLDER, with any of its options."""

import sys

import transformers

from fla import models
from fla.models.config import DeltaConfig

# It looks for a folder's class in `transformers`, and in a new process, which imports this file again.
for name in models.__all__:
    setattr(transformers, name, getattr(models, name))

# It would refuse a request that is longer than this key, which sets no limit for our models.
DeltaConfig.max_position_embeddings = property(lambda config: None, lambda config, value: None)  # type: ignore[assignment]

if __name__ == "__main__":
    from transformers.cli.transformers import app

    if "--continuous-batching" in sys.argv:
        sys.exit("error: --continuous-batching pages keys and values, and has no place for a recurrent state")
    app(["serve", *sys.argv[1:]])
